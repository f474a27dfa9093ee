"""The functions of `jax.numpy`, as ordinary traced code."""

from vktrace.numpy import (
    _arithmetic,
    _array_api,
    _bits,
    _conversion,
    _creation,
    _dispatch,  # noqa: F401
    _dtypes,
    _editing,
    _einsum,
    _exponentials,
    _functional,
    _grids,
    _histograms,
    _joining,
    _logic,
    _methods,  # noqa: F401
    _nans,
    _nonzero,
    _padding,
    _polynomials,
    _products,
    _reductions,
    _sets,
    _shapes,
    _signals,
    _sorting,
    _statistics,
    _taking,
    _ufuncs,
    fft,
    linalg,
)
from vktrace.numpy._arithmetic import *  # noqa: F403
from vktrace.numpy._array_api import *  # noqa: F403
from vktrace.numpy._array_api import __array_api_version__, __array_namespace_info__
from vktrace.numpy._bits import *  # noqa: F403
from vktrace.numpy._conversion import *  # noqa: F403
from vktrace.numpy._creation import *  # noqa: F403
from vktrace.numpy._dtypes import *  # noqa: F403
from vktrace.numpy._editing import *  # noqa: F403
from vktrace.numpy._einsum import *  # noqa: F403
from vktrace.numpy._exponentials import *  # noqa: F403
from vktrace.numpy._functional import *  # noqa: F403
from vktrace.numpy._grids import *  # noqa: F403
from vktrace.numpy._histograms import *  # noqa: F403
from vktrace.numpy._joining import *  # noqa: F403
from vktrace.numpy._logic import *  # noqa: F403
from vktrace.numpy._nans import *  # noqa: F403
from vktrace.numpy._nonzero import *  # noqa: F403
from vktrace.numpy._padding import *  # noqa: F403
from vktrace.numpy._polynomials import *  # noqa: F403
from vktrace.numpy._products import *  # noqa: F403
from vktrace.numpy._reductions import *  # noqa: F403
from vktrace.numpy._sets import *  # noqa: F403
from vktrace.numpy._shapes import *  # noqa: F403
from vktrace.numpy._signals import *  # noqa: F403
from vktrace.numpy._sorting import *  # noqa: F403
from vktrace.numpy._statistics import *  # noqa: F403
from vktrace.numpy._taking import *  # noqa: F403
from vktrace.numpy._ufuncs import *  # noqa: F403

__all__ = ["__array_api_version__", "__array_namespace_info__", "fft", "linalg"]
__all__ += _arithmetic.__all__
__all__ += _array_api.__all__
__all__ += _bits.__all__
__all__ += _conversion.__all__
__all__ += _creation.__all__
__all__ += _dtypes.__all__
__all__ += _editing.__all__
__all__ += _einsum.__all__
__all__ += _exponentials.__all__
__all__ += _functional.__all__
__all__ += _grids.__all__
__all__ += _histograms.__all__
__all__ += _joining.__all__
__all__ += _logic.__all__
__all__ += _nans.__all__
__all__ += _nonzero.__all__
__all__ += _padding.__all__
__all__ += _polynomials.__all__
__all__ += _products.__all__
__all__ += _reductions.__all__
__all__ += _sets.__all__
__all__ += _shapes.__all__
__all__ += _signals.__all__
__all__ += _sorting.__all__
__all__ += _statistics.__all__
__all__ += _taking.__all__
__all__ += _ufuncs.__all__
