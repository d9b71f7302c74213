"""Plain-torch replacements for functions of the same name in ``vllm._cpu_ops``.

``slots`` maps a position in the batch to the request's row in the runner's state tables;
``starts`` holds the offset of each request in the flat token batch, then the total.
"""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

F = TypeVar("F", bound=Callable[..., Any])
REPLACEMENTS: dict[str, Callable[..., Any]] = {}


def _replaces(function: F) -> F:
    REPLACEMENTS[function.__name__] = function
    return function


def _requests(slots: Tensor, starts: Tensor) -> Iterator[tuple[int, int, int]]:
    """Yield (state row, first token, end token) for each request of the batch."""
    offsets = starts.tolist()
    return zip(slots.tolist(), offsets, offsets[1:], strict=False)


@_replaces
def gather_block_table_cpu(table: Tensor, out: Tensor, slots: Tensor, num_blocks: Tensor, _padded_rows: int) -> None:
    for index, slot in enumerate(slots.tolist()):
        used = int(num_blocks[slot])
        out[index, :used] = table[slot, :used]


@_replaces
def compute_slot_mapping_cpu(
    table: Tensor,
    out: Tensor,
    slots: Tensor,
    starts: Tensor,
    positions: Tensor,
    block_size: int,
    enabled: bool,
    padding: int,
) -> None:
    out.fill_(padding)
    if enabled:
        for slot, first, end in _requests(slots, starts):
            where = positions[first:end]
            out[first:end] = table[slot, where // block_size] * block_size + where % block_size


@_replaces
def prepare_prefill_inputs_cpu(
    input_ids: Tensor,
    _lookahead: Tensor,  # read only by speculative decoding
    slots: Tensor,
    starts: Tensor,
    tokens: Tensor,
    prompt_lengths: Tensor,
    computed: Tensor,
) -> None:
    for slot, first, end in _requests(slots, starts):
        done = int(computed[slot])
        if done < prompt_lengths[slot]:
            input_ids[first:end] = tokens[slot, done : done + end - first]


@_replaces
def prepare_pos_seq_lens_cpu(
    slots: Tensor, starts: Tensor, computed: Tensor, positions: Tensor, lengths: Tensor
) -> None:
    lengths.zero_()
    for index, (slot, first, end) in enumerate(_requests(slots, starts)):
        positions[first:end] = computed[slot] + torch.arange(end - first)
        lengths[index] = computed[slot] + end - first


@_replaces
def prepare_mrope_positions_cpu(
    positions: Tensor, prefill: Tensor, shifts: Tensor, slots: Tensor, starts: Tensor, lengths: Tensor, computed: Tensor
) -> None:
    axes = len(positions)
    for slot, first, end in _requests(slots, starts):
        where = computed[slot] + torch.arange(end - first)
        in_prompt = computed[slot] < lengths[slot]
        positions[:, first:end] = prefill[slot * axes : (slot + 1) * axes, where] if in_prompt else where + shifts[slot]


@_replaces
def combine_sampled_and_draft_tokens_cpu(
    input_ids: Tensor,
    slots: Tensor,
    last_sampled: Tensor,
    starts: Tensor,
    lengths: Tensor,
    prompt_lengths: Tensor,
    _drafts: Tensor,
    _logit_offsets: Tensor,
    num_logits: int,
    num_new: int,
) -> Tensor:
    count = len(slots)
    if num_logits != count or num_new != 1:
        raise NotImplementedError("the CPU stand-in has no speculative decoding")
    last = starts[1 : count + 1].long() - 1
    decoding = lengths[:count] > prompt_lengths[slots]
    input_ids[last[decoding]] = last_sampled.flatten()[slots[decoding]].to(input_ids.dtype)
    return last


@_replaces
def post_update_cpu(
    slots: Tensor,
    computed: Tensor,
    last_sampled: Tensor,
    histogram: Tensor | None,
    sampled: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    starts: Tensor | None,
    tokens: Tensor,
    totals: Tensor,
) -> None:
    for index, slot in enumerate(slots.tolist()):
        if slot < 0:
            continue
        for token in sampled[index, : int(num_sampled[index])].tolist():
            tokens[slot, int(totals[slot])] = token
            totals[slot] += 1
            last_sampled[slot] = token
            if histogram is not None:
                histogram[slot, token] += 1
        fed = 0 if starts is None else int(starts[index + 1] - starts[index])
        computed[slot] += fed - int(num_rejected[index])


@_replaces
def get_prompt_logprobs_token_ids_cpu(
    num_tokens: int, starts: Tensor, slots: Tensor, computed: Tensor, tokens: Tensor
) -> Tensor:
    targets = torch.zeros(num_tokens, dtype=torch.int64)
    for slot, first, end in _requests(slots, starts):
        following = tokens[slot, int(computed[slot]) + 1 :][: end - first]
        targets[first : first + len(following)] = following
    return targets


@_replaces
def gumbel_sample_cpu(
    logits: Tensor,
    slots: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    _drafting: bool,
    _fp64: bool,
) -> Tensor:
    """Sample reproducibly per (seed, position); the stream differs from real vLLM's."""
    chosen = logits.argmax(-1)
    for index, slot in enumerate(slots.tolist()):
        if temperatures[slot] > 0:
            row = logits[index].float() / (temperatures[slot] if apply_temperature else 1)
            seed = hash((int(seeds[slot]), int(positions[index])))
            generator = torch.Generator().manual_seed(seed)
            chosen[index] = torch.multinomial(row.softmax(-1), 1, generator=generator)[0]
    return chosen


@_replaces
def cpu_attn_get_scheduler_metadata(**_: Any) -> None:
    """Plan nothing: attention below walks the requests one by one."""


@_replaces
def cpu_attn_reshape_and_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,  # [blocks, KV heads, block size, head size]
    value_cache: Tensor,
    cells: Tensor,
    _isa: str,
    **_: Any,
) -> None:
    live = (cells >= 0).nonzero().flatten()
    block, offset = cells[live] // key_cache.shape[2], cells[live] % key_cache.shape[2]
    key_cache[block, :, offset] = key[live]
    value_cache[block, :, offset] = value[live]


@_replaces
def cpu_attention_with_kv_cache(
    *,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    output: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    scale: float,
    causal: bool,
    sliding_window: int,
    block_table: Tensor,
    softcap: float,
    alibi_slopes: Tensor | None,
    s_aux: Tensor | None,
    dynamic_causal: Tensor | None,
    **_: Any,
) -> None:
    extras = (alibi_slopes, s_aux, dynamic_causal)
    if softcap or key_cache.dtype != query.dtype or any(x is not None for x in extras):
        raise NotImplementedError("the CPU stand-in has no soft cap, ALiBi, sinks, mixed masks or quantized KV cache")
    offsets = query_start_loc.tolist()
    for blocks, length, first, end in zip(block_table, seq_lens.tolist(), offsets, offsets[1:], strict=False):
        past = torch.arange(length)
        block, offset = blocks[past // key_cache.shape[2]], past % key_cache.shape[2]
        distance = past[length - (end - first) :, None] - past
        visible = distance >= 0 if causal else torch.ones_like(distance, dtype=torch.bool)
        if sliding_window > 0:
            visible &= distance.abs() < sliding_window
        q, k, v = (
            x.transpose(0, 1)[None].float()
            for x in (query[first:end], key_cache[block, :, offset], value_cache[block, :, offset])
        )
        attended = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, attn_mask=visible, scale=scale, enable_gqa=True
        )
        output[first:end] = attended[0].transpose(0, 1)


@_replaces
def mla_decode_kvcache_cpu(
    out: Tensor, query: Tensor, cache: Tensor, scale: float, block_table: Tensor, lengths: Tensor
) -> None:
    """Attend over the latent cache, whose leading columns double as the values."""
    for index, length in enumerate(lengths.tolist()):
        past = torch.arange(length)
        latent = cache[block_table[index, past // cache.shape[1]], past % cache.shape[1]].float()
        weights = (query[index].float() @ latent.T * scale).softmax(-1)
        out[index] = weights @ latent[:, : out.shape[-1]]
