"""Generate text on the CPU."""

from pypto_serving.cli.generate import generate, generation_parser

if __name__ == "__main__":
    generate(generation_parser(__doc__, engine_options=["dtype", "kernels"]), backend="cpu")
