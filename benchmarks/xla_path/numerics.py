"""Statistics, linear algebra and physics."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import linalg, special, stats

from benchmarks.xla_path.program import Program, integers, normal


def kalman_filter() -> Program:
    """The log likelihood of a linear state-space model, in its dynamics and its noise."""
    states, seen = 6, 3

    def likelihood(p: Any, ys: Any, h: Any) -> Any:
        a, q, r = p["dynamics"], jnp.diag(jnp.exp(p["q"])), jnp.diag(jnp.exp(p["r"]))

        def step(belief: Any, y: Any) -> Any:
            mean, covariance = a @ belief[0], a @ belief[1] @ a.T + q
            s = h @ covariance @ h.T + r
            gain = jnp.linalg.solve(s, h @ covariance).T
            density = stats.multivariate_normal.logpdf(y, h @ mean, s)
            return (mean + gain @ (y - h @ mean), covariance - gain @ s @ gain.T), density

        return lax.scan(step, (jnp.zeros(states), jnp.eye(states)), ys)[1].sum()

    p = {"dynamics": normal(states, states) / 4, "q": normal(states) / 4, "r": normal(seen) / 4}
    return Program(likelihood, (p, normal(200, seen), normal(seen, states)), ("grad", "jacfwd"))


def gaussian_process() -> Program:
    """The marginal likelihood, by a Cholesky factor."""

    def likelihood(p: Any, x: Any, y: Any) -> Any:
        scaled = x / jnp.exp(p["lengths"])
        kernel = jnp.exp(p["scale"] - 0.5 * jnp.sum((scaled[:, None] - scaled) ** 2, -1))
        factor = jnp.linalg.cholesky(kernel + jnp.exp(p["noise"]) * jnp.eye(len(x)))
        return -0.5 * y @ linalg.cho_solve((factor, True), y) - jnp.log(jnp.diag(factor)).sum()

    p = {"lengths": normal(3) / 4, "scale": np.float32(0.1), "noise": np.float32(-1)}
    return Program(likelihood, (p, normal(256, 3), normal(256)), ("grad", "jacfwd", "hessian"))


def spectra() -> Program:
    """A loss on eigenvectors and singular values."""

    def loss(a: Any, target: Any) -> Any:
        values, vectors = jnp.linalg.eigh(a @ a.T + jnp.eye(len(a)))
        whitening = (vectors * lax.rsqrt(values)) @ vectors.T
        return jnp.sum((whitening - target) ** 2) + jnp.linalg.svd(a, compute_uv=False).sum()

    return Program(loss, (normal(96, 96) / 8, normal(96, 96, seed=1) / 8))


def linear_flow() -> Program:
    """A normalizing flow: a matrix exponential, a solve and a log determinant."""

    def loss(a: Any, x: Any) -> Any:
        flow = linalg.expm(a) + jnp.eye(len(a))
        return jnp.mean(jnp.linalg.solve(flow, x) ** 2) + jnp.linalg.slogdet(flow)[1]

    return Program(loss, (normal(64, 64) / 16, normal(64, 256)), ("grad", "jvp"))


def mixture() -> Program:
    """A Gaussian mixture with full covariances: a batch of triangular solves."""

    def likelihood(p: Any, x: Any) -> Any:
        def component(mean: Any, raw: Any) -> Any:
            factor = jnp.tril(raw, -1) + jnp.diag(jnp.exp(jnp.diag(raw)))
            z = linalg.solve_triangular(factor, (x - mean).T, lower=True)
            return -0.5 * jnp.sum(z**2, 0) - jnp.trace(raw)

        each = jax.vmap(component)(p["means"], p["factors"])
        return special.logsumexp(each + jax.nn.log_softmax(p["weights"])[:, None], 0).sum()

    p = {"means": normal(10, 16), "factors": normal(10, 16, 16) / 16, "weights": normal(10)}
    return Program(likelihood, (p, normal(1000, 16)), ("grad", "hvp"))


def logistic_regression() -> Program:
    def loss(w: Any, x: Any, y: Any) -> Any:
        logits = x @ w
        return jnp.sum(jnp.logaddexp(0, logits) - y * logits) + w @ w / 2

    arguments = normal(64) / 8, normal(4000, 64), integers(2, 4000).astype(np.float32)
    return Program(loss, arguments, ("grad", "hessian"))


def hierarchical() -> Program:
    """Zero-inflated negative binomial counts, with an effect for each group."""

    def density(p: Any, x: Any, groups: Any, counts: Any) -> Any:
        mean = jnp.exp(x @ p["slopes"] + (jnp.exp(p["spread"]) * p["effects"])[groups])
        shape, extra = jnp.exp(p["shapes"])[groups], jax.nn.sigmoid(p["zeros"])
        each = special.gammaln(counts + shape) - special.gammaln(shape)
        each += shape * jnp.log(shape / (shape + mean)) - counts * jnp.log1p(shape / mean)
        each = jnp.where(
            counts == 0, jnp.log(extra + (1 - extra) * jnp.exp(each)), jnp.log1p(-extra) + each
        )
        prior = stats.t.logpdf(p["effects"], 4).sum() + stats.norm.logcdf(p["slopes"]).sum()
        return each.sum() + prior

    p = {"slopes": normal(8) / 8, "effects": normal(50), "shapes": normal(50, seed=1) / 4}
    p |= {"spread": np.float32(-1), "zeros": np.float32(-1)}
    data = normal(10_000, 8), integers(50, 10_000), integers(6, 10_000).astype(np.float32)
    return Program(density, (p, *data), ("grad", "grad of 8 chains"))


def spectral_loss() -> Program:
    """The distance between the spectrograms of two sounds, at two resolutions."""

    def spectrogram(sound: Any, size: int) -> Any:
        return jnp.abs(jnp.fft.rfft(sound.reshape(len(sound), -1, size) * jnp.hanning(size)))

    def loss(sound: Any, target: Any) -> Any:
        pairs = [(spectrogram(sound, n), spectrogram(target, n)) for n in (256, 1024)]
        return sum(
            jnp.mean((a - b) ** 2) + jnp.abs(jnp.log(a + 1e-3) - jnp.log(b + 1e-3)).mean()
            for a, b in pairs
        )

    return Program(loss, (normal(8, 16384), normal(8, 16384, seed=1)))


def lennard_jones() -> Program:
    """The energy of all pairs in a periodic box, within a cutoff."""
    side = 8

    def energy(positions: Any) -> Any:
        apart = positions[:, None] - positions
        squared = jnp.sum((apart - side * jnp.round(apart / side)) ** 2, -1)
        near = (squared < 9) & ~jnp.eye(len(positions), dtype=bool)
        sixth = jnp.sqrt(jnp.where(near, squared, 1)) ** -6
        return jnp.where(near, 2 * (sixth**2 - sixth), 0).sum()

    grid = np.indices((side,) * 3, np.float32).reshape(3, -1).T
    return Program(energy, (grid + normal(side**3, 3) / 16,), ("grad", "hvp"))


def bundle_adjustment() -> Program:
    """The residuals of a camera's view of some points."""

    def residuals(camera: Any, points: Any, pixels: Any) -> Any:
        angle = jnp.linalg.norm(camera[:3])
        axis, moved = camera[:3] / angle, points - camera[3:6]
        along = jnp.outer(moved @ axis, axis) * (1 - jnp.cos(angle))
        turned = moved * jnp.cos(angle) + jnp.cross(axis, moved) * jnp.sin(angle) + along
        flat = turned[:, :2] / jnp.maximum(turned[:, 2:], 0.1)
        radius = jnp.sum(flat**2, 1, keepdims=True)
        return camera[6] * flat * (1 + camera[7] * radius + camera[8] * radius**2) - pixels

    arguments = normal(9) / 4, normal(256, 3) + np.float32([0, 0, 6]), normal(256, 2)
    return Program(residuals, arguments, ("jacfwd", "jacrev"))


def predator_prey() -> Program:
    """The Lotka-Volterra equations, solved by Diffrax with adaptive steps."""
    import diffrax

    def field(_: Any, y: Any, k: Any) -> Any:
        return jnp.stack([k[0] * y[0] - k[1] * y[0] * y[1], k[3] * y[0] * y[1] - k[2] * y[1]])

    def loss(k: Any, seen: Any) -> Any:
        solution = diffrax.diffeqsolve(
            *(diffrax.ODETerm(field), diffrax.Tsit5(), 0.0, 10.0, 0.1, jnp.ones(2), k),
            saveat=diffrax.SaveAt(ts=jnp.linspace(0, 10, len(seen))),
            stepsize_controller=diffrax.PIDController(1e-5, 1e-5),
        )
        return jnp.mean((solution.ys - seen) ** 2)

    return Program(loss, (np.float32([1.5, 1, 3, 1]), normal(20, 2)))


PROGRAMS = (
    *(kalman_filter, gaussian_process, spectra, linear_flow, mixture, logistic_regression),
    *(hierarchical, spectral_loss, lennard_jones, bundle_adjustment, predator_prey),
)
