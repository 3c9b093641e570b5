"""Converts a model of transformers into one of ours."""

import os
import re
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.types import Device
from tqdm.auto import tqdm

from fla.interop.convert.configs import MULTIMODAL, check_model_type, translate
from fla.interop.convert.conversion import Conversion
from fla.interop.convert.placement import Placement, check_constants, check_shape, is_constant, place_all
from fla.interop.convert.sources import HEAD, Checkpoint, Header, LoadedModel, Reassembled, Source
from fla.models.base.causal_lm import CausalLM
from fla.models.base.kept_tensors import MTP_PREFIX
from fla.modules.moe import Experts

__all__ = ["from_transformers"]

_DROPPED = re.compile(r"(model\.)?visual\..*|.*\.rotary_emb\.inv_freq")
_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
PROGRESS_DELAY = 2  # seconds before a progress bar shows


def from_transformers(
    model: Any,
    share_weights: bool = False,
    *,
    dtype: torch.dtype | None = None,
    device: Device = None,
    revision: str | None = None,
    keep_mtp: bool = True,
) -> CausalLM:
    """Returns a model of ours that computes what a causal LM of transformers does.

    Files are read one tensor at a time, after the config, the names and the shapes have been checked. Of a multimodal
    model only the text model is taken. Remote code is never run.

    Args:
        model: The model itself, a folder with its safetensors files, or its name on the hub.
        share_weights: For a model in memory: tensors that keep their layout, dtype and device are not copied, so a
            change to one model shows in both.
        dtype: The dtype of the result. By default every tensor keeps its own.
        device: The device of the result. By default that of `model`, or the CPU for files.
        revision: A branch, tag or commit on the hub.
        keep_mtp: Whether to carry a multi-token-prediction head's tensors along, for `to_transformers`.

    Raises:
        ValueError: For a type, option, tensor or quantisation that the result could not reproduce.
    """
    if dtype not in (None, *_FLOATS):
        raise ValueError(f"`dtype` must be None or one of {_FLOATS}, got {dtype!r}")
    source = _open(model, share_weights, revision)
    device = source.default_device() if device is None else torch.device(device)
    is_multimodal = source.config.model_type in MULTIMODAL
    text_config = source.config.get_text_config() if is_multimodal else source.config
    check_model_type(text_config.model_type)
    conversion, config = translate(text_config)
    config.source_config = {name: x for name, x in text_config.to_dict().items() if name != "auto_map"}
    _build_on_meta(conversion, config)  # the layers refuse bad options here, before any weights are downloaded

    weights = Reassembled(source, conversion.cut_in_files)
    constants = [key for key in weights.keys if is_constant(conversion, key)]
    keys = [key for key in weights.keys if not (_DROPPED.fullmatch(key) or key in constants)]
    mtp_keys = [key for key in keys if key.startswith(MTP_PREFIX)]
    own_keys = [key for key in keys if not key.startswith(MTP_PREFIX)]
    config.tie_word_embeddings = source.is_tied and HEAD not in keys
    place_all(conversion, own_keys, _stored_tensors(_build_on_meta(conversion, config)))
    headers = weights.headers(keys if keep_mtp else own_keys)
    if keep_mtp and mtp_keys:
        config.kept_tensors = {key: list(headers[key].shape) for key in mtp_keys}
    converted = _build_on_meta(conversion, config)
    wanted = _stored_tensors(converted)
    placements = place_all(conversion, headers, wanted)
    for key, placement in placements.items():
        check_shape(key, headers[key].shape, placement, wanted)
    if constants:
        check_constants(conversion, weights.tensors(constants))

    if is_multimodal:
        warnings.warn(f"only the text model of this {source.config.model_type} is converted", stacklevel=2)
    dtypes = _choose_dtypes(converted, placements, headers, dtype)
    tensors = _read(weights, placements, wanted, dtypes, device, share_weights)
    return _finish(converted, tensors, source)


def _open(model: Any, share_weights: bool, revision: str | None) -> Source:
    if isinstance(model, str | os.PathLike):
        if share_weights:
            raise ValueError("`share_weights` needs a model in memory, not a folder or a name")
        return Checkpoint(model, revision)
    if revision is not None:
        raise ValueError("`revision` applies to a name on the hub, not to a model in memory")
    return LoadedModel(model)


def _build_on_meta(conversion: Conversion, config: Any) -> CausalLM:
    with torch.device("meta"):
        return conversion.target(config)


def _stored_tensors(model: CausalLM) -> dict[str, Tensor]:
    return {key: x for key, x in model.state_dict().items() if not (key == HEAD and model.config.tie_word_embeddings)}


def _embeddings_key(model: CausalLM) -> str:
    return f"{model.base_model_prefix}.embeddings.weight"


def _choose_dtypes(
    model: CausalLM, placements: dict[str, Placement], headers: dict[str, Header], dtype: torch.dtype | None
) -> dict[str, torch.dtype]:
    """Checkpoints keep decays, norms or routers in float32 beside 16-bit matrices. Only the latter need one dtype."""
    found = {part.key: headers[key].dtype for key, placement in placements.items() for part in placement.parts}
    dtypes = {}
    for key, own in found.items():
        owner, _, name = key.rpartition(".")
        if name == "correction_bias":
            dtypes[key] = torch.float32
        elif isinstance(model.get_submodule(owner), nn.Linear | nn.Conv1d | Experts):
            dtypes[key] = dtype or found[_embeddings_key(model)]
        else:
            dtypes[key] = dtype or own
    return dtypes


def _read(
    weights: Reassembled,
    placements: dict[str, Placement],
    wanted: dict[str, Tensor],
    dtypes: dict[str, torch.dtype],
    device: torch.device,
    share_weights: bool,
) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for key, x in tqdm(weights.tensors(placements), "Converting", len(placements), unit="tensor", delay=PROGRESS_DELAY):
        placement = placements[key]
        if placement.is_whole:
            name = placement.parts[0].key
            tensors[name] = x.reshape(wanted[name].shape).to(device, dtypes[name], copy=not share_weights)
            continue
        for name in {part.key for part in placement.parts} - tensors.keys():
            tensors[name] = torch.empty(wanted[name].shape, dtype=dtypes[name], device=device)
        placement.write(x, tensors)
    return tensors


def _finish(model: CausalLM, tensors: dict[str, Tensor], source: Source) -> CausalLM:
    embeddings = tensors[_embeddings_key(model)]
    head = tensors.setdefault(HEAD, embeddings)
    # Some tied checkpoints store the head too. As in transformers, one that differs stays apart.
    model.config.tie_word_embeddings = source.is_tied and (head is embeddings or torch.equal(head, embeddings))
    assign_tensors(model, tensors)
    if source.generation_config is not None:
        model.generation_config = source.generation_config
    return model.train(source.training)


def assign_tensors(model: Any, tensors: dict[str, Tensor]) -> None:
    """Makes `tensors` the weights of a model that was built on the meta device."""
    model.load_state_dict(tensors, assign=True)
    for module in model.modules():
        module._is_hf_initialized = True  # or `resize_token_embeddings` might start it afresh
    if model.config.tie_word_embeddings:
        model.lm_head.weight = model.get_input_embeddings().weight
        model.tie_weights()
