"""Peak memory of whole processes: against llama-imatrix, the limit given, and what `--dry-run` predicted."""

import sys
from dataclasses import asdict

from benchmarks.workspace import (
    GGUF,
    Cost,
    Workspace,
    arguments,
    generated,
    heading,
    measure,
    predicted,
    row,
    shown,
)


def run(space, label, *command, remark=lambda cost: ""):
    output = space.folder / "ours.gguf"
    command = list(map(str, [*GGUF, *command, "-t", space.threads, "-o", output]))
    estimate, cost = predicted(command), measure(command, writes=output)
    row(label, shown(cost), shown(estimate), f"{estimate.peak_mb / cost.peak_mb:.2f}", remark(cost))
    return output, cost


def against_llama_imatrix(space):
    options = ["-m", space.f16, "-f", space.text, "--chunks", 4]
    command = space.llama.command(
        "llama-imatrix", *options, "-t", space.threads, "-o", space.folder / "theirs.gguf"
    )
    theirs = Cost(**space.kept("llama-imatrix", lambda: asdict(measure(command))))

    def share(cost):
        return f"{cost.peak_mb / theirs.peak_mb:.2f} of `llama-imatrix`'s {theirs.peak_mb:,.0f} MB"

    run(space, "`imatrix`, 4 chunks", "imatrix", *options, remark=share)


def experts(space):
    checkpoint = generated(space.options.work_dir / "experts", "expert_checkpoint")
    size = sum(path.stat().st_size for path in checkpoint.iterdir()) / 1e9
    command = ["quantize", checkpoint, "Q4_K_M", "--calibrate", "--chunks", space.options.chunks]
    output, _ = run(space, f"`quantize --calibrate`, a generated Mixtral of {size:.1f} GB", *command)
    space.llama.complete(output, "It loads and runs", tokens=2)


def deepseek(space):
    checkpoint = generated(space.options.work_dir / "deepseek", "deepseek_checkpoint")
    size = sum(path.stat().st_size for path in checkpoint.iterdir())
    limit = size // 3
    command = ["quantize", checkpoint, "Q4_K_M", "--calibrate", "--chunks", space.options.chunks]
    label = (
        f"`quantize --calibrate --max-memory {limit // 10**6}M`, a DeepSeek-V3 of {size / 1e9:.1f} GB in FP8"
    )
    output, cost = run(space, label, *command, "--max-memory", f"{limit // 10**6}M")
    if cost.peak_mb * 1e6 > limit:
        sys.exit("That is more than the limit.")
    space.llama.complete(output, "It loads and runs", tokens=2)


def small_model(space, layers):
    return generated(space.options.work_dir / f"small-{layers}", "small_checkpoint", layers)


def depth(space):
    for label, words in (("imatrix", []), ("quantize", ["Q4_K_M", "--effort", "best"])):
        costs = []

        def growth(cost, costs=costs):
            costs.append(cost)
            ratios = cost.seconds / costs[0].seconds, cost.peak_mb / costs[0].peak_mb
            return "{:.1f}× the time, {:.2f}× the memory".format(*ratios) if costs[1:] else ""

        for layers in (3, 30):
            command = [label, small_model(space, layers), *words, "--chunks", 8]
            run(space, f"`{' '.join([label, *words[1:]])}`, {layers} layers", *command, remark=growth)


def vocabulary(space):
    model = generated(space.options.work_dir / "small-many-tokens", "small_checkpoint", 3, 262_144)
    command = ["quantize", model, "Q4_K_M", "--effort", "best", "--chunks", 8]
    run(space, "`quantize --effort best`, 3 layers and 262,144 tokens", *command)


def text(space):
    limit, path = "600M", space.folder / "long.txt"
    for times in (1, 10):
        path.write_bytes(space.text.read_bytes()[:60_000] * times)
        command = ["imatrix", small_model(space, 3), "-f", path, "--max-memory", limit]
        run(space, f"`imatrix --max-memory {limit}`, {path.stat().st_size // 1000} KB of text", *command)


JOBS = {"peer": against_llama_imatrix} | {
    job.__name__: job for job in (experts, deepseek, depth, vocabulary, text)
}

if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    workspace = Workspace(parser.parse_args())
    heading("Work", "Measured", "Predicted", "Memory, predicted over measured", "")
    for name in workspace.options.only:
        JOBS[name](workspace)
