"""What `--dry-run` estimates for a 70 B and a 671 B model at this machine's rates, and their traffic.

The checkpoints are sparse files of the right shapes, which take no disk. Nothing here is a measured run.
"""

import json
import subprocess

from benchmarks.workspace import GGUF, arguments, generated, heading, in_child, row

_MODELS = {"Llama-3-70B": "llama", "DeepSeek-V3": "deepseek_v3"}
# With how often a streamed run reads the weights, and whether ranks exchange Hessians.
_JOBS = {"Q4_K_M --calibrate": (2, False), "Q4_K_M --effort best": (6, True)}


def summed_bytes(checkpoint, hessians):
    """That are all-reduced. They do not depend on the text."""
    from ggufkit.families import network_of
    from ggufkit.pipeline.source import open_model
    from ggufkit.pipeline.specs import Source
    from ggufkit.quantize.gptq.yaqa import ROW_BLOCK
    from ggufkit.runtime.progress import Reporter

    network = network_of(model := open_model(Source(checkpoint), Reporter()))
    total = sum(8 * t.row_length * network.experts(name) for name, t in network.layer_matrices.items())
    for stage in network.layer_stages if hessians else ():
        for group in ([model.tensors[name] for name in names] for names in stage.groups):
            first = group[0]
            total += 4 * network.experts(first.name) * first.row_length**2
            if not network.roles[first.name].is_stack:  # Qronos' errors, and YAQA's rows
                errors = first.row_count if first is stage.residual_matrix else first.row_length
                total += 4 * errors * first.row_length
                total += 4 * sum(t.row_count * min(t.row_count, ROW_BLOCK) for t in group)
    return total


def gigabytes(count):
    return f"{float(f'{count / 1e9:.2g}'):,g} GB"


def main():
    options = arguments(__doc__).parse_args()
    heading("Model", "Work", "Time", "Memory", "Working disk", "Streamed", "All-reduced")
    for name, kind in _MODELS.items():
        folder = generated(options.work_dir / f"sparse-{kind}", "largest_checkpoint", kind)
        size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
        for job, (reads, hessians) in _JOBS.items():
            command = [
                *GGUF,
                "quantize",
                folder,
                *job.split(),
                "-t",
                options.threads,
                "--max-memory",
                "1000G",
            ]
            printed = subprocess.check_output([*map(str, command), "--dry-run", "--json", "-q"])
            estimate = json.loads(printed)["estimate"]
            sizes = (
                estimate["memory"],
                estimate["disk"],
                reads * size,
                in_child(summed_bytes, folder, hessians),
            )
            row(
                name,
                f"`{job}`",
                f"{estimate['seconds'] / 3600:,.1f} h",
                *(gigabytes(n) for n in sizes),
            )


if __name__ == "__main__":
    main()
