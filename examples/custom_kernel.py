"""A compute shader of your own inside a jitted function, with its gradient.

The operation is an exponential moving average along each row, y[t] = decay * y[t - 1] + x[t]. As a
`lax.scan` it takes a dispatch for every step; one invocation per row does it all in one.
"""

import numpy as np

import vktrace
import vktrace.numpy as jnp

GLSL = """
void main() {
    uint row = gl_GlobalInvocationID.x, steps = in0_shape[1];
    if (row >= in0_shape[0]) return;
    float total = 0.0;
    for (uint t = 0; t < steps; t++) {
        total = in1[0] * total + in0[row * steps + t];
        out0[row * steps + t] = total;
    }
}
"""


def smooth_in_numpy(x, decay):
    y = x.copy()
    for t in range(1, x.shape[1]):
        y[:, t] += decay * y[:, t - 1]
    return y


@vktrace.custom_vjp
def smooth(x, decay):
    groups = (len(x) + 63) // 64
    return vktrace.kernel(GLSL, out_shape=x, grid=groups, reference=smooth_in_numpy, name="smooth")(x, decay)


def smooth_forward(x, decay):
    y = smooth(x, decay)
    return y, (y, decay)


def smooth_backward(saved, slope):
    """The gradient is the same average, taken from the other end."""
    y, decay = saved
    x_slope = smooth(slope[:, ::-1], decay)[:, ::-1]
    return x_slope, (x_slope[:, 1:] * y[:, :-1]).sum()


smooth.defvjp(smooth_forward, smooth_backward)


def main():
    x = np.random.default_rng(0).standard_normal((100, 200), dtype=np.float32)
    vktrace.testing.assert_matches_numpy(smooth, x, 0.9)
    vktrace.testing.check_grads(smooth, (x, 0.9), modes=["rev"])
    print("The kernel matches NumPy, and its gradient matches finite differences.")

    @vktrace.jit
    def step(decay, x, target):
        return decay - 0.02 * vktrace.grad(lambda decay: jnp.mean((smooth(x, decay) - target) ** 2))(decay)

    decay, target = jnp.float32(0), smooth(x, 0.8)
    for _ in range(100):
        decay = step(decay, x, target)
    print(f"Fitted a decay of {decay:.3f} to data made with 0.8.")


if __name__ == "__main__":
    main()
