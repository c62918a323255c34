"""Where and in which form a verb writes."""

import os

from optax_ema._common.messages import short_list
from optax_ema._common.types import Params
from optax_ema._io.checkpoints import models, output, safetensors
from optax_ema._io.checkpoints.listing import DiskEntry
from optax_ema._io.checkpoints.models import ModelFiles
from optax_ema._io.convert.by_name import by_name
from optax_ema._io.huggingface import files, rounding
from optax_ema._io.huggingface.export import ExportRequest
from optax_ema._io.huggingface.model_folder import ModelFolder
from optax_ema._io.huggingface.opening import checkpoint_at, model_folder_in
from optax_ema.posthoc._mixing import saving
from optax_ema.posthoc._mixing.extract import with_live_weights
from optax_ema.posthoc._mixing.sums import WeightedMean


class Destination:
    """It is checked before any work is done."""

    def __init__(
        self,
        out: str,
        like: str | None,
        rename: list[tuple[str, list[str]]] | None,
        frozen: list[str] | None,
        dtype: str | None,
    ) -> None:
        self.is_like = like is not None
        self.path, self._dtype = (
            output.check_destination(out, is_like=self.is_like),
            rounding.checked_dtype(dtype),
        )
        self._like = None if like is None else checkpoint_at(like)
        self._rename, self._frozen = dict(rename or ()), frozen or ()
        if (rename or frozen) and like is None:
            raise ValueError("--rename and --frozen fit the weights to a folder. Pass --like.")

    def save_merge(self, mix: WeightedMean, model: ModelFiles | None, item: str | None) -> None:
        """Hugging Face checkpoints come out as they went in, or without a config as --like is."""
        is_flat = self.path.suffix == safetensors.SUFFIX
        is_folder = model and not model.keys and os.path.isdir(mix.latest.location)
        if model and not is_flat and (model.has_config or (is_folder and not self.is_like)):
            self._save_as_latest(mix, ModelFolder(model))
            return
        self._save(mix, None, item)
        if model and not (is_flat or self.is_like):
            print(
                "Safetensors went in, and the result is an Orbax checkpoint. For a folder that "
                "from_pretrained loads, pass --like with the folder of the model."
            )

    def save_average(self, mix: WeightedMean, checkpoint: DiskEntry, item: str | None) -> None:
        """The live weights at `item` fill its gaps."""
        if item is not None:
            self._save(*with_live_weights(mix, checkpoint, item, self.is_like))
            return
        self._save(mix)
        if not self.is_like and (gaps := [*map(mix.latest.leaves.name, mix.latest.leaves.absent)]):
            print(
                f"The average has no value for {short_list(gaps)}. --item adds the live weights there."
            )

    def _save_as_latest(self, mix: WeightedMean, latest: ModelFolder) -> None:
        output.check_destination(self.path, is_like=True)
        if self._rename or self._frozen:
            raise ValueError(
                "Hugging Face checkpoints keep their own tensors, so --rename and --frozen do not "
                "apply. To fit them to --like, merge into a .safetensors file, and merge that."
            )
        if base := self._like:
            parts = {} if models.has_weights(base) else models.subfolders(base)
            base = parts.get(latest.folder.name) or (models.choose(base).folder if parts else base)
            files.check_base(latest, base)
        _show_left_out(saving.save_as_latest(mix, self.path, latest, base, self._dtype))

    def _save(self, mix: WeightedMean, params: Params = None, item: str | None = None) -> None:
        from tqdm import tqdm  # Only now, since `show` does without it.

        if self._like:
            like, convert = model_folder_in(self._like, item), by_name(None, rename=self._rename)
            shipment = ExportRequest(self.path, like, convert, self._frozen, self._dtype)
            _show_left_out(saving.save_like(mix, shipment, params))
            return
        form = "reading {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
        with tqdm(total=1, disable=None, leave=False, bar_format=form) as bar:
            mix.progress = lambda share: bar.update(share - bar.n) if share < 1 else bar.close()
            left_out = saving.save(mix, self.path, params, self._dtype)
        if left_out:
            print(f"Masked-out or empty leaves, written as None or not at all: {left_out}")


def _show_left_out(names: list[str]) -> None:
    if names:
        print(f"Left out, since no model is loaded from them: {', '.join(names)}")
