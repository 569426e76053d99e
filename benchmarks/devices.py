"""A GPU's times on random weights: against the same machine's CPU, or for a model of Llama-3-8B's shape."""

from benchmarks.workspace import GGUF, Workspace, arguments, generated, heading, measure, row, shown


def against_the_cpu(options):
    """On layers of SmolLM2-1.7B's shape."""
    layers = options.layers or 24
    options.model = generated(options.work_dir / f"wide-{layers}", "wide_checkpoint", layers)
    space = Workspace(options)
    quantized, output = space.our_quantize("Q4_K_M")[0], space.folder / "timed.gguf"
    jobs = {
        "imatrix": ["imatrix", space.f16, "-o", output],
        "eval": ["eval", quantized, "--reference", space.f16],
        "quantize --effort best": ["quantize", space.f16, "Q4_K_M", "--effort", "best", "-o", output],
    }
    heading("Work", options.device, "cpu", "Speed-up")
    for label, command in jobs.items():
        command += ["--chunks", options.chunks, "-t", space.threads]
        gpu, cpu = (
            measure([*GGUF, *command, "--device", device], [space.f16], output)
            for device in (options.device, "cpu")
        )
        row(f"`{label}`", shown(gpu), shown(cpu), f"{cpu.seconds / gpu.seconds:.1f}×")


def llama_8b(options):
    """From the checkpoint, with every core and the shipped text. The goals are for an H100."""
    layers = options.layers or 32
    model = generated(options.work_dir / f"llama-8b-{layers}", "llama_8b_checkpoint", layers)
    output, weights = options.work_dir / "llama-8b.gguf", sorted(model.glob("*.safetensors"))
    jobs = {"imatrix --chunks 128": "30 s", "quantize --effort best --target-size Q4_K_M": "900 s"}
    heading("Work", options.device, "Goal")
    for label, goal in jobs.items():
        cost = measure(
            [*GGUF, *label.split(), model, "--device", options.device, "-o", output], weights, output
        )
        row(f"`{label}`", shown(cost), goal)


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--llama-8b", action="store_true", help="the checkpoint takes 16 GB of disk")
    parser.add_argument("--layers", type=int, help="(default: the model's)")
    options = parser.parse_args()
    options.work_dir.mkdir(parents=True, exist_ok=True)
    (llama_8b if options.llama_8b else against_the_cpu)(options)
