"""The functions of `jax.numpy`, as ordinary traced code. Each module lists the names that it adds."""

from vktrace.numpy import (
    _arithmetic,
    _conversion,
    _creation,
    _dtypes,
    _exponentials,
    _joining,
    _logic,
    _methods,  # noqa: F401
    _nonzero,
    _products,
    _reductions,
    _shapes,
)
from vktrace.numpy._arithmetic import *  # noqa: F403
from vktrace.numpy._conversion import *  # noqa: F403
from vktrace.numpy._creation import *  # noqa: F403
from vktrace.numpy._dtypes import *  # noqa: F403
from vktrace.numpy._exponentials import *  # noqa: F403
from vktrace.numpy._joining import *  # noqa: F403
from vktrace.numpy._logic import *  # noqa: F403
from vktrace.numpy._nonzero import *  # noqa: F403
from vktrace.numpy._products import *  # noqa: F403
from vktrace.numpy._reductions import *  # noqa: F403
from vktrace.numpy._shapes import *  # noqa: F403

__all__ = []
__all__ += _arithmetic.__all__
__all__ += _conversion.__all__
__all__ += _creation.__all__
__all__ += _dtypes.__all__
__all__ += _exponentials.__all__
__all__ += _joining.__all__
__all__ += _logic.__all__
__all__ += _nonzero.__all__
__all__ += _products.__all__
__all__ += _reductions.__all__
__all__ += _shapes.__all__
