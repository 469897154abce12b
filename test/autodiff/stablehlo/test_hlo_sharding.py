"""A data-parallel gradient on several host devices. As a script, this is one process of it."""

import os
import socket
import subprocess
import sys

DEVICES = 4


def launch(*arguments, devices):
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    return subprocess.Popen([sys.executable, __file__, *map(str, arguments)], env=environment)


def exit_codes(*processes):
    try:
        return [process.wait(timeout=240) for process in processes]
    finally:
        for process in processes:
            process.kill()


def test_on_four_devices():
    assert exit_codes(launch(devices=DEVICES)) == [0]


def test_across_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    assert exit_codes(*(launch(address, rank, devices=DEVICES // 2) for rank in range(2))) == [0, 0]


def main(address=None, rank=None):
    import jax
    import jax.numpy as jnp
    import numpy as np
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    import enzyme_mlir.jax as ours

    if address:
        jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
    mesh = Mesh(np.array(jax.devices()), ["data"])
    rows, whole = PartitionSpec("data"), PartitionSpec()
    rng = np.random.default_rng(0)
    w, x = (rng.normal(size=shape).astype(np.float32) for shape in ((5, 3), (8, 5)))

    def loss(w, x, constrain=lambda y: y):
        return jnp.tanh(constrain(x @ w)).sum()

    def split(y):
        return jax.lax.with_sharding_constraint(y, NamedSharding(mesh, rows))

    def placed(array, spec):
        return jax.make_array_from_callback(
            array.shape, NamedSharding(mesh, spec), array.__getitem__
        )

    def check(got, want):
        for shard in got.addressable_shards:
            np.testing.assert_allclose(shard.data, np.asarray(want)[shard.index], atol=1e-5)

    dw, dx = jax.grad(loss, (0, 1))(w, x)
    given = placed(w, whole), placed(x, rows)
    lowered = jax.jit(ours.grad(lambda w, x: loss(w, x, split), (0, 1))).lower(*given)
    assert lowered.as_text().count("sdy.sharding_constraint") == 2
    compiled = lowered.compile()
    assert "all-reduce" in compiled.as_text() and "all-gather" not in compiled.as_text()
    got = compiled(*given)
    assert len(got[1].sharding.device_set) == DEVICES
    assert got[1].addressable_shards[0].data.shape == (8 // DEVICES, 5)
    check(got[0], dw)
    check(got[1], dx)
    if address:
        return

    wide = jax.jit(ours.jacfwd(lambda w, x: loss(w, x, split)))
    check(wide(*given), dw)
    manual = jax.shard_map(ours.grad(loss), mesh=mesh, in_specs=(whole, rows), out_specs=whole)
    check(jax.jit(manual)(*given), dw)

    explicit = jax.make_mesh((DEVICES,), ["data"], (jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(explicit):
        got = jax.jit(ours.grad(loss, (0, 1)))(jax.device_put(w, whole), jax.device_put(x, rows))
    assert got[1].sharding.spec[0] == "data"
    check(got[0], dw)


if __name__ == "__main__":
    main(*sys.argv[1:])
