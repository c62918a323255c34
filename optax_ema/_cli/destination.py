"""`Destination`: where a verb writes its result, and in which format.

The first row that applies decides the format:

    a merge of Hugging Face checkpoints   a folder like the latest of them (`_export_as_latest`)
    --like is given                       a folder like that model (`_export_like`)
    --out ends in .safetensors            one such file (`_save_tree`)
    anything else                         an Orbax checkpoint (`_save_tree`)

`Destination._keeps_input_format` has the exact conditions of the first row.
"""

import os

from optax_ema._common.messages import short_list
from optax_ema._common.types import Params
from optax_ema._io.checkpoints import models, output, safetensors
from optax_ema._io.checkpoints.listing import DiskEntry
from optax_ema._io.checkpoints.models import ModelFiles
from optax_ema._io.convert.by_name import ByName
from optax_ema._io.convert.specs import ByNameOptions
from optax_ema._io.huggingface import configs, files, rounding
from optax_ema._io.huggingface.export import ExportRequest
from optax_ema._io.huggingface.model_folder import ModelFolder
from optax_ema._io.huggingface.opening import checkpoint_at, open_like
from optax_ema.posthoc._checkpoints.stored_ema import with_live_weights
from optax_ema.posthoc._mean import saving
from optax_ema.posthoc._mean.weighted_mean import WeightedMean

_FITTING_OPTIONS = "--rename, --frozen, --tied and --lora-scale"


class Destination:
    """A verb's output options, which are checked on construction, before any work is done.

    Args:
        out: The new file or folder.
        like: A Hugging Face model whose form the result is to take.
        rename: Pairs of a part of the tensors' names in `like`, and its paths in the checkpoint.
        frozen: Glob patterns for tensors of `like` that are copied if the checkpoint lacks them.
        tied: Pairs of a tensor of `like` that the checkpoint lacks, and the one that it is tied to.
        lora_scale: The number by which the trained model multiplies its adapters' products.
        dtype: The dtype of the float weights in the result.

    Attributes:
        path: `out`, as an absolute path.
        has_like: Whether `like` was given.
    """

    def __init__(
        self,
        out: str,
        like: str | None,
        rename: list[tuple[str, list[str]]] | None,
        frozen: list[str] | None,
        tied: list[tuple[str, str]] | None,
        lora_scale: float | None,
        dtype: str | None,
    ) -> None:
        self.has_like = like is not None
        self.path = output.check_destination(out, is_model_folder=self.has_like)
        self._is_single_file = self.path.suffix == safetensors.SUFFIX
        self._dtype = rounding.checked_dtype(dtype)
        self._like = None if like is None else checkpoint_at(like)
        self._rename = dict(rename or ())
        self._frozen = frozen or ()
        self._tied = dict(tied or ())
        self._lora_scale = lora_scale
        self._has_fitting_options = bool(rename or frozen or tied) or lora_scale is not None
        if self._has_fitting_options and like is None:
            raise ValueError(f"{_FITTING_OPTIONS} fit the weights to a folder. Pass --like.")

    def save_merge(
        self, mean: WeightedMean, latest_model: ModelFiles | None, item: str | None
    ) -> None:
        """Computes and writes a mean of checkpoints.

        Args:
            mean: The mean.
            latest_model: The safetensors of the latest checkpoint, or None if it is Orbax's.
            item: The `--item` that was merged. If `--like` gives the form and is a pipeline, `item`
                names its component too, as "unet" does.
        """
        if latest_model and self._keeps_input_format(mean, latest_model):
            self._export_as_latest(mean, ModelFolder(latest_model))
            return
        if self._like:
            self._export_like(mean, open_like(self._like, item), params=None)
            return
        self._save_tree(mean, params=None)
        if latest_model and not self._is_single_file:
            print(
                "The input is safetensors, but the result is an Orbax checkpoint. For a folder "
                "that from_pretrained loads, pass --like with the folder of the model."
            )

    def save_ema(
        self, ema: WeightedMean, checkpoint: DiskEntry, item: str | None, count: int | None = None
    ) -> None:
        """Computes and writes an EMA.

        Args:
            ema: The EMA, which may lack some leaves, such as masked-out ones or batch statistics.
            checkpoint: The checkpoint that `item` refers to. Without `item`, it is not used.
            item: The path of the live weights, which fill in the leaves that the EMA lacks.
            count: The EMA's count of steps, if it is known. An EMA of diffusers records it.
        """
        live_weights = None
        if item is not None:
            ema, live_weights = with_live_weights(
                ema, checkpoint, item, with_batch_stats=self.has_like
            )
        if self._like:
            # Here `item` is a path in an Orbax checkpoint, so `--like` must be a single model.
            self._export_like(ema, open_like(self._like), live_weights, count)
            return
        self._save_tree(ema, live_weights)

        leaves = ema.latest.leaves
        if item is None and leaves.absent:
            names = short_list(leaves.name(path) for path in leaves.absent)
            print(f"The EMA has no value for {names}. --item adds the live weights there.")

    def _keeps_input_format(self, mean: WeightedMean, latest_model: ModelFiles) -> bool:
        """Returns whether a merge of safetensors is written as a folder like its latest checkpoint.

        Checkpoints with a config can be loaded as they are, so they keep their format even under
        `--like`. Folders without one keep theirs only if there is no `--like` to take it from,
        and if the merge is of whole folders: not of single files, or of some of their tensors.
        An `--out` that ends in .safetensors is always one file.
        """
        if self._is_single_file:
            return False
        if latest_model.has_config:
            return True
        is_whole_folder = not latest_model.item_keys and os.path.isdir(mean.latest.location)
        return is_whole_folder and not self.has_like

    def _export_as_latest(self, mean: WeightedMean, latest: ModelFolder) -> None:
        """Writes a folder like `latest`. `--like` adds only missing files, such as a tokenizer."""
        # Without --like, --out has not been checked as a Hugging Face folder, which must be local.
        output.check_destination(self.path, is_model_folder=True)
        if self._has_fitting_options:
            raise ValueError(
                f"Hugging Face checkpoints keep their own tensors, so {_FITTING_OPTIONS} do not "
                "apply. To fit them to --like, merge into a .safetensors file, and merge that."
            )
        base = None
        if self._like:
            base = _matching_model_folder(self._like, latest.folder.name)
            files.check_base(latest, base)
        left_out = saving.export_as_latest(mean, self.path, latest, base, self._dtype)
        _print_left_out_files(left_out)

    def _export_like(
        self, mean: WeightedMean, like: ModelFolder, params: Params, ema_count: int | None = None
    ) -> None:
        """Writes a folder with the names and layouts of `like`. `params` fill the mean's gaps."""
        convert = ByName(options=ByNameOptions.from_arguments(rename=self._rename))
        config = None
        if ema_count is not None and configs.EMA_STEP_ENTRY in like.config:
            config = {configs.EMA_STEP_ENTRY: ema_count}
        request = ExportRequest(
            self.path,
            like,
            convert,
            self._frozen,
            self._dtype,
            config,
            self._tied,
            self._lora_scale,
        )
        left_out = saving.export_like(mean, request, params)
        _print_left_out_files(left_out)

    def _save_tree(self, mean: WeightedMean, params: Params) -> None:
        """Writes a safetensors file or an Orbax checkpoint. `params` fill the mean's gaps."""
        from tqdm import tqdm  # Imported late, because `show` works without it.

        bar_format = "reading {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
        # With disable=None, only a terminal gets the bar.
        with tqdm(total=1, disable=None, leave=False, bar_format=bar_format) as bar:

            def show_progress(fraction: float) -> None:
                if fraction < 1:
                    bar.update(fraction - bar.n)
                else:
                    bar.close()

            mean.on_progress = show_progress
            num_left_out = saving.save_tree(mean, self.path, params, self._dtype)
        if num_left_out:
            print(f"Masked-out or empty leaves, written as None or not at all: {num_left_out}")


def _matching_model_folder(like: DiskEntry, name: str) -> DiskEntry:
    """Returns the folder within `like` that corresponds to a checkpoint's model folder `name`.

    That is `like` itself, unless it keeps its models in subfolders, as a diffusers pipeline does.
    It is then the subfolder called `name`, such as "unet", or else the only subfolder.
    """
    if models.has_weights(like):
        return like
    subfolders = models.subfolders(like)
    if not subfolders:
        return like
    if name in subfolders:
        return subfolders[name]
    return models.choose(like).folder  # Raises an error if there are several.


def _print_left_out_files(names: list[str]) -> None:
    if names:
        print(f"Left out, since no model is loaded from them: {', '.join(names)}")
