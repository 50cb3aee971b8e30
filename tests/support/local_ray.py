"""A one-machine Ray that reaches for nothing outside. Run as a module, it is the head, until its stdin closes."""

import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from support.servers import ENVIRONMENT


def isolated(command):
    """`command` in a network namespace that has only loopback, or None where one cannot be made."""
    wrapper = ["unshare", "--user", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    try:
        subprocess.run([*wrapper, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return [*wrapper, *command]


@contextmanager
def local_ray(num_cards):
    """Gives the environment in which `serve` finds it."""
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:  # short, for socket paths
        # Without this file Ray asks three clouds' metadata services where it is, even with statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        environment = ENVIRONMENT | {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "nowhere",  # a head from `ray start` would report that they are off
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or it swaps 127.0.0.1 for the address that leads to 8.8.8.8
        }
        command = [sys.executable, "-m", "support.local_ray", str(num_cards)]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
        ) as head:
            address = head.stdout.readline().strip()
            assert address.startswith("127.0.0.1:"), "Ray did not start"
            yield environment | {"RAY_ADDRESS": address}


def build_faulty(options):
    from pypto_serving.server.ray.deployments import build_on
    from support.faulty_server import FaultyLLM

    return build_on(FaultyLLM, options)


if __name__ == "__main__":
    import ray

    context = ray.init(
        address="local",
        num_cpus=8,
        resources={"NPU": int(sys.argv[1]), "TPU": 0},  # finding a TPU would send it to a metadata service too
        include_dashboard=False,
        log_to_driver=False,
        object_store_memory=200 << 20,
        _node_ip_address="127.0.0.1",
    )
    print(context.address_info["gcs_address"], flush=True)
    sys.stdin.read()
    ray.shutdown()
