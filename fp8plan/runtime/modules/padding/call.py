"""Decides for each block of a training call whether it runs on packed tokens, and runs it so.

A block is packed inside its own `forward`. Engines, checkpoints and the code between blocks see only padded tensors.
The first padded call of each kind is a probe: it computes all tokens, and its backward shows whether any that would
have been skipped has a gradient. Packed calls repeat that check.
"""

import weakref
from collections import deque
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from fp8plan.errors import ModelError
from fp8plan.plan.model_info import BlockPacking
from fp8plan.runtime.compat import block_calls
from fp8plan.runtime.compat.autograd import has_saved_tensors_hooks
from fp8plan.runtime.compat.stream_capture import is_stream_capturing
from fp8plan.runtime.cuda_graphs import manager
from fp8plan.runtime.forward_context import get_forward_context
from fp8plan.runtime.modules import matmul_hooks
from fp8plan.runtime.modules.padding import state as padding_state
from fp8plan.runtime.modules.padding.gradient_check import GradientFindings, check_gradient
from fp8plan.runtime.modules.padding.layout import (
    TokenLayout,
    create_layout,
    find_required_tokens,
    find_selected_tokens,
)
from fp8plan.runtime.modules.padding.state import PackedBlock, PaddingState
from fp8plan.trace import block_arguments, huggingface
from fp8plan.trace.inputs import Inputs

if TYPE_CHECKING:
    from fp8plan.runtime.model_runtime import ModelRuntime

_MAX_CALLS_PER_MASK = 4
"""A script may pass the same mask in every step."""
_READS_PADDING_REASON = "the loss reads tokens that the attention mask hides"
_PROBE_REASON = "no backward has shown yet that masked tokens have no gradient"


@dataclass(eq=False)
class StackPass:
    """One pass of a padded batch through a stack of sibling blocks."""

    state: PaddingState
    kind: Hashable
    """The stack, and how the model was called. Each kind is probed by itself."""
    layout: TokenLayout
    is_packed: bool
    """Whether the blocks run on packed tokens. Otherwise this is a probe."""
    is_mask_violated: Tensor | None = None
    """A boolean scalar on the device: whether the mask of a later block shows a token that the first one hid."""

    def check_gradient(self, grad: Tensor) -> None:
        """Check the gradient of a block's padded output at the end of the running backward."""
        check_gradient(grad, self.layout.is_selected, self.is_mask_violated, self._apply_findings)

    def _apply_findings(self, findings: GradientFindings) -> None:
        if not findings.reads_skipped_tokens:
            if findings.reads_selected_tokens:  # a gradient that is zero everywhere shows nothing
                self.state.confirmed_calls.add(self.kind)
            return
        self.state.reads_padding = True
        self.state.set_compute_reason(_READS_PADDING_REASON)
        if self.is_packed:
            raise ModelError(
                "the loss now reads tokens that the attention mask hides, and `padding: skip` has not computed them\n"
                "  The loss and the gradients of this batch are wrong. Set `padding: compute` in the policy."
            )


@dataclass
class _StackProgress:
    """The latest pass through a stack. `stack_pass` is `None` if that computes all tokens without a check."""

    stack_pass: StackPass | None
    shape: tuple[int, ...]
    masks: list[weakref.ref[Tensor]]
    block_ids: set[int] = field(default_factory=set)


class _Decision(NamedTuple):
    """How one block ran under one mask."""

    mask_storage: weakref.ref[torch.UntypedStorage]
    mask_shape: torch.Size
    stack_pass: StackPass | None


class PaddedCall:
    """The decisions of one training call of a model. They last as long as its autograd graph, for recomputation."""

    def __init__(self, state: PaddingState, module: nn.Module, inputs: Inputs) -> None:
        self.state = state
        self._module_reference = weakref.ref(module)
        self._kind: Any = (type(module), len(inputs.args), frozenset(inputs.kwargs))
        self._labels = {name: inputs.kwargs.get(name) for name in ("labels", "shift_labels")}
        self._first_sequence_number = block_calls.get_next_sequence_number()
        self._end_sequence_number = self._first_sequence_number
        self._progress_by_stack: dict[str, _StackProgress] = {}
        self._decisions_by_block_id: dict[int, list[_Decision]] = {}

    def finish_call(self, outputs: Any) -> None:
        """Make the decisions available to the backward of the tensors in the pytree `outputs`."""
        self._end_sequence_number = block_calls.get_next_sequence_number()
        self._labels = {}
        if self._decisions_by_block_id:
            _finished_calls.add(self)
            for value in tree_leaves(outputs):
                self._attach_to_graph(value)

    def _attach_to_graph(self, value: Any) -> None:
        if type(value) is Tensor and value.grad_fn is not None:
            metadata: Any = value.grad_fn.metadata
            metadata[id(self)] = self

    def _attach_to_mask(self, mask: Tensor) -> None:
        """Live as long as `mask`, which a checkpoint holds, in case no tensor with a graph is seen."""
        calls = vars(mask.untyped_storage()).setdefault("_fp8plan_calls", deque(maxlen=_MAX_CALLS_PER_MASK))
        if self not in calls:
            calls.append(self)

    def prepare_block(self, block: nn.Module, inputs: Inputs) -> StackPass | None:
        """Return the pass that this call of `block` belongs to, or `None` if it runs as under `padding: compute`."""
        packed_block = self.state.blocks_by_id.get(id(block))
        if packed_block is None or not block.training:
            return None
        packing = packed_block.packing
        arguments = block_arguments.flatten_arguments(block, inputs)
        mask = arguments.get(packing.mask_path)
        hidden_states = arguments.get(packing.token_arguments[0].path)
        if not _is_supported_mask(mask, hidden_states, packing):
            return None
        assert mask is not None
        assert hidden_states is not None
        self._attach_to_graph(hidden_states)
        self._attach_to_mask(mask)
        decisions = self._decisions_by_block_id.setdefault(id(block), [])
        progress = self._progress_by_stack.get(packed_block.stack)
        is_known_mask = progress is not None and any(reference() is mask for reference in progress.masks)
        if progress is not None and is_known_mask and id(block) in progress.block_ids:
            return decisions[-1].stack_pass

        shape = hidden_states.shape[:2]
        if progress is None or progress.shape != shape or id(block) in progress.block_ids:
            stack_pass = self._begin_pass(block, packed_block, expand_mask(mask, shape), hidden_states)
            progress = _StackProgress(stack_pass, shape, [weakref.ref(mask)])
            self._progress_by_stack[packed_block.stack] = progress
        elif not is_known_mask:
            progress.masks.append(weakref.ref(mask))
            if progress.stack_pass is not None:
                _check_later_mask(progress.stack_pass, expand_mask(mask, shape))
        progress.block_ids.add(id(block))

        stack_pass = progress.stack_pass
        if stack_pass is not None and not self._matches_trace(block, packed_block, arguments):
            stack_pass = None
        if stack_pass is not None and stack_pass.is_packed and len(progress.block_ids) == 1:
            self.state.skipped_token_count += shape.numel() - stack_pass.layout.token_count
        decisions.append(_Decision(weakref.ref(mask.untyped_storage()), mask.shape, stack_pass))
        return stack_pass

    def _begin_pass(
        self, block: nn.Module, packed_block: PackedBlock, mask: Tensor, hidden_states: Tensor
    ) -> StackPass | None:
        # Without gradients, only the first forward of a reentrant checkpoint is followed by a backward.
        if not (torch.is_grad_enabled() or hidden_states.requires_grad) or matmul_hooks.get_matmul_hook(block):
            return None
        max_unpacked_tokens = self.state.max_unpacked_tokens
        if manager.supports_cuda_graphs(mask.device) and hidden_states.shape[:2].numel() <= max_unpacked_tokens:
            self.state.set_compute_reason(f"the host limits a call of up to {max_unpacked_tokens:,} tokens")
            return None
        if is_stream_capturing(mask.device):
            self.state.set_compute_reason("the script captures a CUDA graph")
            return None
        labeled_tokens = self._find_labeled_tokens(hidden_states)
        layout = create_layout(find_selected_tokens(mask, labeled_tokens))
        if layout is None:
            return None
        restriction = self.state.find_stack_restriction(packed_block.stack, hidden_states)
        if restriction is not None:
            self.state.set_compute_reason(restriction)
            return None
        kind = (packed_block.stack, self._kind)
        is_packed = kind in self.state.confirmed_calls or self._is_loss_known(labeled_tokens)
        self.state.set_compute_reason(None if is_packed else _PROBE_REASON)
        return StackPass(self.state, kind, layout, is_packed)

    def _is_loss_known(self, labeled_tokens: Tensor | None) -> bool:
        """Return whether only a per-token loss of transformers reads this call, so that it needs no probe.

        A resumed `Trainer` then computes the same bits as the run that saved the checkpoint.
        """
        module = self._module_reference()
        return labeled_tokens is not None and module is not None and huggingface.is_only_loss_read(module)

    def _find_labeled_tokens(self, hidden_states: Tensor) -> Tensor | None:
        """Return the tokens whose own label counts, or whose next one does, or `None` if the call has no labels."""
        is_labeled = None
        for name, labels in self._labels.items():
            if not isinstance(labels, Tensor) or labels.shape != hidden_states.shape[:2] or labels.is_floating_point():
                continue
            is_counted = labels.to(hidden_states.device) >= 0
            if name == "labels":
                is_counted = is_counted | functional.pad(is_counted[:, 1:], (0, 1))
            is_labeled = is_counted if is_labeled is None else is_labeled | is_counted
        return is_labeled

    def _matches_trace(self, block: nn.Module, packed_block: PackedBlock, arguments: Mapping[str, Any]) -> bool:
        if huggingface.find_kv_cache(arguments.values()) is not None:
            self.state.set_compute_reason("the call has a key-value cache")
            return False
        mismatch = padding_state.find_argument_mismatch(block, packed_block.packing, arguments)
        if mismatch is not None:
            self.state.plan_mismatch = f"{packed_block.name}: planned to skip padding, but {mismatch}"
            self.state.set_compute_reason(f"{packed_block.name} is not called as it was traced")
        return mismatch is None

    def list_matches(self, block: nn.Module, inputs: Inputs, sequence_number: int) -> list[tuple[Any, _Decision]]:
        """Return the decisions that a recomputation of `block` may repeat, each with a key that ranks it.

        The autograd node `sequence_number` asks for the recomputation. It was created during the original call, unless
        checkpoints are nested. The mask has its original storage, unless the checkpoint has offloaded it.
        """
        decisions = self._decisions_by_block_id.get(id(block))
        if not decisions:
            return []
        mask = block_arguments.flatten_arguments(block, inputs).get(
            self.state.blocks_by_id[id(block)].packing.mask_path
        )
        if type(mask) is not Tensor:
            return []
        owns_node = self._first_sequence_number <= sequence_number < self._end_sequence_number
        matches = []
        for decision in decisions:
            has_storage = decision.mask_storage() is mask.untyped_storage()
            if decision.mask_shape == mask.shape and (owns_node or has_storage):
                matches.append(((owns_node, has_storage, self._first_sequence_number), decision))
        return matches


_finished_calls: "weakref.WeakSet[PaddedCall]" = weakref.WeakSet()


def begin_padded_call(runtime: "ModelRuntime", root: nn.Module, module: nn.Module, inputs: Inputs) -> PaddedCall | None:
    """Return the state for a training call of `module`, which is `root` or its backbone, if it may skip padding."""
    if runtime.plan is None or runtime.plan.padding != "skip":
        return None
    if huggingface.is_pretrained(module) and len(inputs.args) < 2 and inputs.kwargs.get("attention_mask") is None:
        return None
    # A reentrant checkpoint of the whole model repeats a call that had no gradients, and so computed all tokens.
    if block_calls.get_running_sequence_number() is not None and not has_saved_tensors_hooks():
        return None
    state = padding_state.get_padding_state(runtime) or padding_state.create_padding_state(runtime, root)
    return None if state.reads_padding else PaddedCall(state, module, inputs)


def find_stack_pass(block: nn.Module, inputs: Inputs) -> StackPass | None:
    """Return the pass of this call of `block`. A recomputation in backward gets that of the call that it repeats."""
    context = get_forward_context()
    if context is not None:
        call = context.get_padded_call()
        return None if call is None else call.prepare_block(block, inputs)
    sequence_number = block_calls.get_running_sequence_number() if _finished_calls else None
    if sequence_number is None:
        return None
    matches = [match for call in list(_finished_calls) for match in call.list_matches(block, inputs, sequence_number)]
    return max(matches, key=lambda match: match[0])[1].stack_pass if matches else None


def _is_supported_mask(mask: Any, hidden_states: Any, packing: BlockPacking) -> bool:
    """Return whether `mask` is one that the analysis of the block covers, for these `hidden_states`."""
    if type(mask) is not Tensor or type(hidden_states) is not Tensor or hidden_states.ndim != 3:
        return False
    batch_size, length, _ = hidden_states.shape
    if mask.ndim != packing.mask_ndim or mask.requires_grad or mask.device != hidden_states.device:
        return False
    if mask.shape[-1] != length or len(mask) not in (1, batch_size) or not hidden_states.numel():
        return False
    if mask.is_floating_point():
        return mask.ndim == 4
    return packing.has_fused_attention


def expand_mask(mask: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return a block's `mask` as boolean or additive, in the shape [batch, heads or 1, length or 1, length]."""
    if mask.ndim == 2:
        mask = mask[:, None, None]
    return (mask if mask.is_floating_point() else mask.bool()).expand(shape[0], -1, -1, -1)


def _check_later_mask(stack_pass: StackPass, mask: Tensor) -> None:
    """Record on the device whether `mask`, as that of a sliding window, needs a token that `stack_pass` skips."""
    is_selected = stack_pass.layout.is_selected
    is_violated = (find_required_tokens(mask, is_selected) & ~is_selected).any()
    was_violated = stack_pass.is_mask_violated
    stack_pass.is_mask_violated = is_violated if was_violated is None else is_violated | was_violated
