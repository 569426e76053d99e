"""What calibration on images gains, for the text model and for a 4-bit projector, on held-out images."""

import hashlib
import json
import os
import shutil
import sys
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from benchmarks.perplexity import log_softmax
from benchmarks.workspace import GGUF, Workspace, arguments, digest, heading, measure, row
from fixtures import mtmd
from ggufkit.corpus.images import read_picture
from ggufkit.format.reader import read_model
from ggufkit.vocab.chat.template import render_chat

# Among scikit-image's data. No scene is in both.
CALIBRATION = (
    *("motorcycle_left.png", "coffee.png", "camera.png", "page.png", "ihc.png"),
    *("hubble_deep_field.jpg", "grass.png", "clock_motion.png"),
)
HELD_OUT = ("astronaut.png", "chelsea.png", "rocket.jpg", "coins.png", "text.png", "retina.jpg")
QUESTION = "Describe the photograph in detail."  # calibration asks other questions
REPLY_TOKENS = 96

# conda-forge's CPU backend takes nine times as long for a tile.
os.environ.setdefault("MTMD_BACKEND_DEVICE", "BLAS")


def photographs(given, names, count):
    if given:
        return sorted(path for path in given.iterdir() if path.suffix.lower() in (".jpg", ".jpeg", ".png"))[
            :count
        ]
    if not (package := find_spec("skimage")):
        sys.exit("The photographs come with scikit-image: pip install --no-deps scikit-image")
    return [Path(package.origin).with_name("data") / name for name in names[:count]]


class ImageWorkspace(Workspace):
    def __init__(self, options):
        super().__init__(options)
        self.folder /= f"images-{options.longest_edge}"
        self.folder.mkdir(exist_ok=True)
        self.held_out = photographs(options.score, HELD_OUT, options.scored_images)
        self.calibration = photographs(options.images, CALIBRATION, options.calibration_images)
        if {*map(digest, self.held_out)} & {*map(digest, self.calibration)}:
            sys.exit("A scored image is among those for calibration.")

    def linked(self, name, files):
        shutil.rmtree(folder := self.folder / name, ignore_errors=True)
        folder.mkdir()
        for file in files:
            (folder / file.name).symlink_to(file.absolute())
        return folder

    @cached_property
    def source(self):
        """The checkpoint with a smaller image size. SmolVLM's own makes up to 17 tiles of every image."""
        name = "preprocessor_config.json"
        folder = self.linked(
            Path(self.options.model).name, [file for file in self.checkpoint.iterdir() if file.name != name]
        )
        settings = json.loads((self.checkpoint / name).read_bytes())
        if self.options.longest_edge:
            settings["size"] = {"longest_edge": self.options.longest_edge}
        (folder / name).write_text(json.dumps(settings))
        return folder

    def written(self, name, command, *options):
        """The text model and the projector that one of our commands writes, and its cost."""
        folder, cost = self.folder / name, None
        if not (self.options.reuse and any(folder.glob("*.gguf"))):
            shutil.rmtree(folder, ignore_errors=True)
            cost = measure([*GGUF, command, self.source, *options, "-t", self.threads, "-o", f"{folder}/"])
        [projector] = folder.glob("mmproj*.gguf")
        [model] = {*folder.glob("*.gguf")} - {projector}
        return model, projector, cost

    def quantized(self, effort, with_images):
        options = self.options
        command = [options.preset, "--effort", effort, "-f", self.text, "--chunks", options.chunks]
        command += ["--mmproj-type", options.mmproj_type] if effort in options.projector_efforts else []
        command += ["--images", self.linked("calibration", self.calibration)] if with_images else []
        return self.written(f"{effort}-{'images' if with_images else 'text'}", "quantize", *command)

    @cached_property
    def reference(self):
        return self.written("f16", "convert", "--outtype", "f16")[:2]

    @cached_property
    def prompt(self):
        message = {"role": "user", "content": mtmd.MARKER + QUESTION}
        return render_chat(read_model(self.reference[0]).metadata, [message], add_generation_prompt=True)

    @cached_property
    def replies(self):
        """The F16 files' own, by greedy decoding."""
        model, projector = self.reference
        command = ["-m", model, "--mmproj", projector, "-p", QUESTION, "-n", REPLY_TOKENS, "--temp", 0]
        command += ["-t", self.threads, "-c", 4096, "--no-warmup"]
        key = f"reply-{digest(model)}-{digest(projector)}"
        return [
            self.kept(
                f"{key}-{digest(image)}",
                lambda image=image: self.llama.run("llama-mtmd-cli", *command, "--image", image).stdout.strip(
                    "\n"
                ),
            )
            for image in self.held_out
        ]

    def run(self, model, projector):
        """For each image, its embeddings and the log-probabilities along the reply, in llama.cpp."""
        with mtmd.load(self.llama, model, projector) as loaded:
            for image, reply in zip(self.held_out, self.replies, strict=True):
                pixels = read_picture(image, str(image)).open()
                path = self.folder / f"embeddings-{digest(projector)}-{digest(image)}.npz"
                if self.options.fresh or not path.exists():
                    np.savez(partial := self.folder / "partial.npz", *loaded.pieces(self.prompt, pixels))
                    partial.rename(path)
                pieces, ids = [*np.load(path).values()], loaded.text.tokenize(reply, add_special=False)
                embeddings = np.concatenate([piece for piece in pieces if piece.ndim == 2])
                yield embeddings, log_softmax(loaded.logits(self.prompt, [pixels], ids, pieces))

    @cached_property
    def expected(self):
        return [*self.run(*self.reference)]

    def scores(self, model, projector):
        """The mean KLD of a reply's tokens, and the embeddings' RMS error as a share of their RMS."""

        def score():
            divergences, error, energy = [], 0.0, 0.0
            for (x, p), (y, q) in zip(self.expected, self.run(model, projector), strict=True):
                divergences += (np.exp(p) * (p - q)).sum(-1).tolist()
                error, energy = error + float(np.square(x - y).sum()), energy + float(np.square(x).sum())
            return [float(np.mean(divergences)), (error / energy) ** 0.5]

        files = "".join(map(digest, (model, projector, *self.reference, *self.held_out)))
        return self.kept(f"scores-{hashlib.sha256(files.encode()).hexdigest()[:16]}", score)


def compare(space):
    options, (f16_model, f16_projector) = space.options, space.reference
    runs = {
        (effort, images): space.quantized(effort, images)
        for effort in options.efforts
        for images in (False, True)
    }

    heading(f"{options.preset} text model", "Calibration", "KLD", "Ratio to text alone", "Time", "Peak")
    for (effort, images), (model, _, cost) in runs.items():
        kld, base = (space.scores(file, f16_projector)[0] for file in (model, runs[effort, False][0]))
        spent = (f"{cost.seconds:,.0f} s", f"{cost.peak_mb:,.0f} MB") if cost else ("", "")
        row(
            f"{effort} effort",
            "text and images" if images else "text",
            f"{kld:.4f}",
            f"{kld / base:.2f}",
            *spent,
        )

    print()
    heading(f"{options.mmproj_type} projector", "Embedding error", "Ratio", "KLD", "Ratio")
    projectors = {"without calibration": runs[options.projector_efforts[0], False][1]}
    projectors |= {f"{effort} effort": runs[effort, True][1] for effort in options.projector_efforts}
    base_kld, base_error = space.scores(f16_model, projectors["without calibration"])
    for name, projector in projectors.items():
        kld, error = space.scores(f16_model, projector)
        row(name, f"{error:.1%}", f"{error / base_error:.2f}", f"{kld:.4f}", f"{kld / base_kld:.2f}")


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.set_defaults(model="HuggingFaceTB/SmolVLM-256M-Instruct", chunks=8)
    parser.add_argument("--images", type=Path, help="a folder for calibration (default: scikit-image's)")
    parser.add_argument("--score", type=Path, help="a folder of other images (default: scikit-image's)")
    parser.add_argument("--calibration-images", type=int, help="use only so many")
    parser.add_argument("--scored-images", type=int, help="score only so many")
    parser.add_argument("--longest-edge", type=int, default=512, help="in pixels, or 0 for the model's own")
    parser.add_argument("--preset", default="Q4_K_M")
    parser.add_argument("--mmproj-type", default="Q4_K")
    parser.add_argument("--efforts", nargs="+", choices=("fast", "best"), default=["fast", "best"])
    parser.add_argument("--projector-efforts", nargs="+", help="those that quantize it (default: the first)")
    parser.add_argument("--reuse", action="store_true", help="score our files of an earlier run")
    given = parser.parse_args()
    given.projector_efforts = given.projector_efforts or given.efforts[:1]
    if not {*given.projector_efforts} <= {*given.efforts}:
        parser.error("--projector-efforts must be among --efforts")
    compare(ImageWorkspace(given))
