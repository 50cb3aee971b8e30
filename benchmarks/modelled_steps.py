"""Qwen3-14B's steps on one 910B, modelled: no card is timed. It exits with 1 if a target is missed.

Usage: python benchmarks/modelled_steps.py [--plot docs/roofline.svg] [--other-buffers]
"""

import argparse
import sys
from dataclasses import dataclass, replace

from pypto_serving.model.qwen3_14b import QWEN3_14B
from pypto_serving.worker.npu.step_model import model_step
from pypto_serving.worker.npu.step_work import BYTES_PER_SECOND, FLOPS_PER_SECOND


@dataclass(frozen=True)
class Case:
    name: str
    spans: list[tuple[int, int]]
    target_ms: float | None = None
    target_share: float | None = None  # of the first case's time
    quantized: bool = False

    def model(self, **options):
        return model_step(replace(QWEN3_14B, quantized=self.quantized), self.spans, **options)


CASES = [
    Case("Decode, batch 1, context 1,024", [(1023, 1)], target_ms=21),
    Case("Decode, batch 16, context 3,338", [(3337, 1)] * 16, target_ms=36),
    Case("Decode, batch 64, context 1,024", [(1023, 1)] * 64, target_ms=50),
    Case("Prefill, 512 tokens", [(0, 512)], target_ms=90),
    Case("Decode in w8a8, batch 1, context 1,024", [(1023, 1)], target_share=0.7, quantized=True),
    Case("Decode, batch 1, context 32,000", [(31_999, 1)]),
    Case("15 decodes at 1,024 with 497 prompt tokens", [(1023, 1)] * 15 + [(0, 497)]),
]


def save_roofline(steps, path):
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "roofline"})
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    intensities = [0.7, FLOPS_PER_SECOND / BYTES_PER_SECOND, 1000]
    roof = [min(FLOPS_PER_SECOND, intensity * BYTES_PER_SECOND) / 1e12 for intensity in intensities]
    axes.loglog(intensities, roof, color="black", label="Roofline: 1.6 TB/s, 364 TFLOP/s")
    for case, step, marker in zip(CASES, steps, "osD^vPx", strict=True):
        flops = sum(kernel.work.repeats * kernel.work.flops for kernel in step.kernels)
        moved = sum(kernel.work.repeats * kernel.work.bytes_moved for kernel in step.kernels)
        axes.plot(flops / moved, flops / step.seconds / 1e12, marker, markersize=8, label=case.name)
    axes.set(title="Qwen3-14B on one 910B: modelled, not timed on a card", xlabel="FLOPs a byte", ylabel="TFLOP/s")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--plot", metavar="FILE", help="draw the roofline; needs matplotlib")
    parser.add_argument("--other-buffers", action="store_true", help="also model the buffering that is not served")
    options = parser.parse_args()

    columns = ["Step", "Program", "Layer, cycles", "Floor, ms", "Modelled, ms", "Target, ms"]
    columns += ["Other buffering, ms"] * options.other_buffers
    print("| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|", flush=True)
    steps, missed = [], False
    for case in CASES:
        steps.append(step := case.model())
        layer, modelled_ms = step.kernels[1].timeline, 1000 * step.seconds
        target_ms = 1000 * case.target_share * steps[0].seconds if case.target_share else case.target_ms
        verdict = other = ""
        if target_ms:
            missed |= modelled_ms > target_ms
            verdict = f"{target_ms:.1f}, {'met' if modelled_ms <= target_ms else 'MISSED'}"
            other = f"{1000 * case.model(other_buffers=True).seconds:.1f}" if options.other_buffers else ""
        times = f"{1000 * step.floor_seconds:.1f}", f"{modelled_ms:.1f}"
        cells = [case.name, f"`{layer.program}`", f"{layer.cycles:,}", *times, verdict, other]
        print("| " + " | ".join(cells[: len(columns)]) + " |", flush=True)
    if options.plot:
        save_roofline(steps, options.plot)
    sys.exit(missed)


if __name__ == "__main__":
    main()
