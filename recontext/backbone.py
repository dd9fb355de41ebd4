"""`Backbone`: a Hugging Face causal model that reads documents, behind TransformerLens hook points."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from transformer_lens.utilities import lm_cross_entropy_loss

from recontext import tasks
from recontext.document import Document
from recontext.document_loader import load_document
from recontext.engine.context import Context
from recontext.engine.forward.plain_pass import LayerRange, run_plain_pass, validate_residual
from recontext.engine.model.activation_cache import build_activation_cache
from recontext.engine.model.delegation import Delegate
from recontext.engine.model.hook_points import HookedBlock
from recontext.engine.model.hooked_model import HookedModel
from recontext.engine.model.loading import load_model, load_tokenizer
from recontext.engine.model.spec import DEFAULT_MODEL, Head, ModelSpec
from recontext.engine.model.token_conversion import Text, TokenConverter, is_text
from recontext.engine.model.weight_accessors import WeightAccessor
from recontext.engine.parity_check import check_model_parity
from recontext.errors import InputError
from recontext.method.cues import build_window_cue
from recontext.method.defaults import CUE_WINDOW, DECAY
from recontext.method.head_resolver import HeadResolver
from recontext.method.head_set import HeadSet
from recontext.method.recipe import Recipe
from recontext.method.relevance import RelevanceRequest, compute_relevances
from recontext.text.file_segments import Paths, Splitters, load_file_segments
from recontext.text.item import Item
from recontext.text.messages import convert_messages
from recontext.text.prompt import Wording
from recontext.text.segments import DocumentSource, build_document_text

# The number and token length of the synthetic items on which a model with no head set is profiled.
_PROFILED_ITEMS = 24
_PROFILED_LENGTH = 400


class Backbone(HookedModel):
    """A TransformerLens `HookedRootModule` around a Hugging Face model. See docs/engine.md.

    Args:
        model: A loaded causal language model, which may be wrapped by PEFT or `torch.compile`.
        tokenizer: Its tokenizer.
        spec: The options that it was loaded with. By default, only its name.

    Raises:
        InputError: If the architecture is not supported, or the engine does not reproduce the model's output.
    """

    to_tokens = Delegate("token_converter")
    to_string = Delegate("token_converter")
    to_str_tokens = Delegate("token_converter")
    to_single_token = Delegate("token_converter")
    to_single_str_token = Delegate("token_converter")
    get_token_position = Delegate("token_converter")
    tokens_to_residual_directions = Delegate("token_converter")

    W_Q = Delegate("weight_accessor")
    W_K = Delegate("weight_accessor")
    W_V = Delegate("weight_accessor")
    W_O = Delegate("weight_accessor")
    W_in = Delegate("weight_accessor")
    W_gate = Delegate("weight_accessor")
    W_out = Delegate("weight_accessor")
    W_pos = Delegate("weight_accessor")
    b_Q = Delegate("weight_accessor")
    b_K = Delegate("weight_accessor")
    b_V = Delegate("weight_accessor")
    b_O = Delegate("weight_accessor")
    b_in = Delegate("weight_accessor")
    b_out = Delegate("weight_accessor")
    b_U = Delegate("weight_accessor")
    QK = Delegate("weight_accessor")
    OV = Delegate("weight_accessor")
    accumulated_bias = Delegate("weight_accessor")

    def __init__(self, model: Any, tokenizer: Any, spec: ModelSpec | None = None) -> None:
        super().__init__(model, tokenizer, spec)
        self.token_converter = TokenConverter(self)
        self.weight_accessor = WeightAccessor(self)
        self.head_resolver = HeadResolver(self, self._generate_profiling_items)
        check_model_parity(self)

    @classmethod
    def load(cls, model: Any = DEFAULT_MODEL, **options: Any) -> "Backbone":
        """Load a model and its tokenizer.

        Args:
            model: A Hugging Face hub name, or a directory that holds a model or a PEFT adapter.
            **options: The fields of `ModelSpec`, such as `device`, `dtype` and `yarn_factor`.

        Returns:
            The backbone.

        Raises:
            InputError: If an option is invalid, or the model cannot be loaded or is not supported.
        """
        if "dtype" in options:
            options["dtype"] = str(options["dtype"]).removeprefix("torch.")
        spec = ModelSpec(str(model), **options)
        return cls(load_model(spec), load_tokenizer(spec), spec)

    # Documents

    def read(
        self,
        text: DocumentSource,
        wording: Wording | None = None,
        cache_dir: str | Path | None = None,
        *,
        system: str | None = None,
    ) -> Document:
        """Prefill a document, once for all the questions that follow.

        Args:
            text: The document's text, or a list of segments, whose labels are replayed with their spans.
            wording: The prompt's wording around the text, the evidence and the question.
            cache_dir: A directory that stores the prefill in chunks. Chunks that it has are not computed again.
            system: The system prompt, which precedes the document in every prompt. Default: `wording.system`.

        Returns:
            The prefilled document.

        Raises:
            InputError: If the text does not fit the context window, the memory, or the disk of `cache_dir`.
        """
        document = Document(self, build_document_text(text), (wording or Wording()).with_system(system), cache_dir)
        document.prefill()
        return document

    def read_messages(
        self,
        messages: Iterable[Any],
        wording: Wording | None = None,
        cache_dir: str | Path | None = None,
        *,
        system: str | None = None,
    ) -> Document:
        """Prefill a chat history as a document. A span's label is its speaker and date. See docs/contexts.md.

        Args:
            messages: Mappings with `role` and `content`, and optionally `name`, `date` and `tool_calls`.
            wording: As in `read`.
            cache_dir: As in `read`.
            system: As in `read`.

        Returns:
            The prefilled document.

        Raises:
            InputError: If a message is invalid, or as in `read`.
        """
        return self.read(convert_messages(messages), wording, cache_dir, system=system)

    def read_files(
        self,
        paths: Paths,
        wording: Wording | None = None,
        cache_dir: str | Path | None = None,
        *,
        splitter: Splitters = None,
        encoding: str | None = None,
        system: str | None = None,
    ) -> Document:
        """Prefill files and directories as a document. A span's label is its path and line. See docs/contexts.md.

        Args:
            paths: A path or a list of paths. A directory's hidden, ignored and binary files and its links are omitted.
            wording: As in `read`.
            cache_dir: As in `read`.
            splitter: A `Segment.splitter` for all files, or a dict of them by suffix. Default: by each file's suffix.
            encoding: The encoding of the files that are not Unicode. By default it is detected.
            system: As in `read`.

        Returns:
            The prefilled document.

        Raises:
            InputError: If a path is unreadable, a named file is not text, the text is over 32 MiB, or as in `read`.
        """
        return self.read(load_file_segments(paths, splitter, encoding), wording, cache_dir, system=system)

    def open(self, path: str | Path) -> Document:
        """Open a saved document, without a prefill.

        Args:
            path: A file that `Document.save` wrote.

        Returns:
            The document, with its stored keys and values.

        Raises:
            InputError: If the file is unreadable or damaged, or another model saved it.
        """
        return load_document(self, Path(path))

    # Heads and relevance

    @property
    def head_set(self) -> HeadSet:
        """The bundled or cached head set, or else one that is profiled now. Assign to it to use another."""
        return self.head_resolver.get_default_head_set()

    @head_set.setter
    def head_set(self, head_set: HeadSet) -> None:
        self.head_resolver.assigned = head_set

    def heads_for(self, recipe: Recipe) -> Sequence[Head]:
        """Resolve the heads that a recipe reads on this model.

        Args:
            recipe: A recipe. If its `heads` is None, it reads `head_set`.

        Returns:
            (layer, head) pairs.

        Raises:
            InputError: If the model lacks one of the heads, or they were profiled on other weights.
        """
        return self.head_resolver.resolve_heads(recipe.heads)

    def relevance(
        self,
        token_ids: Sequence[int],
        heads: Sequence[Head] | HeadSet | None = None,
        cue_window: int = CUE_WINDOW,
        decay: float = DECAY,
    ) -> np.ndarray:
        """Compute the paper's relevance vector r, as `Document.ask` does.

        Args:
            token_ids: One prompt.
            heads: The heads whose attention is read. By default, `head_set`.
            cue_window: The number of final tokens that are cues.
            decay: The factor by which a cue's weight decreases with its distance from the last token.

        Returns:
            [position]: the relevance of each token.

        Raises:
            InputError: If an id, a head or an option is invalid.
        """
        resolved_heads = self.heads_for(Recipe(heads=heads, cue_window=cue_window, decay=decay))
        (ids,) = self.token_converter.prepare_input_ids(token_ids).tolist()
        prefix_ids, cue_ids = ids[:-cue_window], ids[-cue_window:]
        cue = build_window_cue(len(cue_ids), cue_window, decay)
        request = RelevanceRequest(cue_ids, cue, resolved_heads, decay)
        return compute_relevances(Context(self, prefix_ids), [request])[0]

    def _generate_profiling_items(self, seed: int) -> Iterator[Item]:
        length = min(_PROFILED_LENGTH, self.cfg.n_ctx // 2)
        for index in range(_PROFILED_ITEMS):
            kind = tasks.KINDS[index % len(tasks.KINDS)]
            with suppress(InputError):  # Some kinds do not fit a small context window.
                yield tasks.generate(kind, index, seed=seed, length=length, depth=None, count_tokens=self.tokens.count)

    # TransformerLens's forward pass

    def forward(
        self,
        tokens: Text | Sequence[int] | Tensor,
        return_type: str | None = "logits",
        prepend_bos: bool | None = None,
        loss_per_token: bool = False,
        *,
        start_at_layer: int | None = None,
        stop_at_layer: int | None = None,
    ) -> Any:
        """Run the model on token ids or plain text, with no chat template.

        Args:
            tokens: Token ids [position] or [batch, position], a text, or a list of texts.
            return_type: "logits", "loss", "both" or None.
            prepend_bos: As in `to_tokens`.
            loss_per_token: Whether the loss is [batch, position - 1], rather than its mean.
            start_at_layer: A block's index. `tokens` is then its input, the residual stream [batch, position, d_model].
            stop_at_layer: A block's index, or `n_layers`. The residual stream at its input is then returned.

        Returns:
            Float32 logits [batch, position, vocabulary], the loss, (logits, loss) or None, by `return_type`.

        Raises:
            InputError: If an option or an id is invalid, the input is longer than the context window, or a hook is
                only on layers that are skipped.
            NonFiniteError: If a logit is infinite or NaN.
        """
        if return_type not in ("logits", "loss", "both", None):
            raise InputError(f"return_type must be 'logits', 'loss', 'both' or None, got {return_type!r}.")
        layers = LayerRange.from_options(self, start_at_layer, stop_at_layer)
        if layers.stop is not None:
            return run_plain_pass(layers, self._prepare_input(tokens, prepend_bos, layers))
        needs_loss = return_type in ("loss", "both")
        if needs_loss and layers.start is not None:
            raise InputError(f"return_type={return_type!r} needs token ids, which start_at_layer lacks. Use loss_fn.")
        if needs_loss and is_text(tokens) and not isinstance(tokens, str):
            raise InputError("The loss of a list of texts would count their padding. Pass one text at a time.")
        inputs = self._prepare_input(tokens, prepend_bos, layers)
        logits = run_plain_pass(layers, inputs)
        if not needs_loss:
            return logits if return_type else None
        loss = self.loss_fn(logits, inputs, per_token=loss_per_token)
        return loss if return_type == "loss" else (logits, loss)

    def _prepare_input(self, tokens: Any, prepend_bos: bool | None, layers: LayerRange) -> Tensor:
        if layers.start is not None:
            return validate_residual(self, tokens)
        return self.token_converter.prepare_input_ids(tokens, prepend_bos).to(self.device)

    def loss_fn(self, logits: Tensor, tokens: Tensor, *, per_token: bool = False) -> Tensor:
        """Compute the next-token cross-entropy.

        Args:
            logits: [batch, position, vocabulary].
            tokens: Token ids [batch, position].
            per_token: Whether to return each token's loss, rather than the mean.

        Returns:
            [batch, position - 1], or a scalar.
        """
        return lm_cross_entropy_loss(logits, tokens.to(logits.device), per_token=per_token)

    def run_with_cache(
        self,
        tokens: Text | Sequence[int] | Tensor,
        names_filter: Any = None,
        remove_batch_dim: bool = False,
        return_cache_object: bool = True,
        **options: Any,
    ) -> tuple[Any, Any]:
        """Run `forward` and record activations, as in TransformerLens.

        Args:
            tokens: As in `forward`.
            names_filter: A hook point's name, a list of names, or a predicate on names. By default, all.
            remove_batch_dim: Whether to drop the batch axis of a batch of one.
            return_cache_object: Whether to return an `ActivationCache`, rather than a dict.
            **options: Options of `forward`, and TransformerLens's, such as `incl_bwd` and `pos_slice`.

        Returns:
            The output of `forward`, and the activations by hook point.

        Raises:
            InputError: Before the pass, if `names_filter` is invalid or the activations would not fit in memory.
        """
        layers = LayerRange.from_options(self, options.get("start_at_layer"), options.get("stop_at_layer"))
        inputs = self._prepare_input(tokens, options.get("prepend_bos"), layers)
        has_names = names_filter is not None and not callable(names_filter)
        names = layers.select_hook_names(self.resolve_hook_names(names_filter), requires_all=has_names)
        batch_size, length = inputs.shape[:2]
        pass_count = 2 if options.get("incl_bwd") else 1
        self.check_cache_memory(names, [(batch_size * length, length)] * pass_count)
        output, activations = super().run_with_cache(
            tokens if is_text(tokens) else inputs, names_filter=names, remove_batch_dim=remove_batch_dim, **options
        )
        if not return_cache_object:
            return output, activations
        return output, build_activation_cache(activations, self, has_batch_dim=not remove_batch_dim)

    def _get_block_variant_bias(self, block: HookedBlock) -> Tensor | None:
        """Return the `b_O` of `block`. `ActivationCache` calls this by name."""
        return block.output_bias
