"""`mixed`: spends a file's bytes on the layers that gain most, or takes them from those that lose least."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from statistics import median

from ..loaders.errors import CheckpointError, shortened
from ..loaders.quantize import mixed
from ..loaders.quantize.plan import Target
from ..loaders.quantize.rules import Role, is_large
from ..loaders.quantize_formats import AS_IS
from ..loaders.report import size_text
from .export import Output
from .plan import FilePlan

Targets = dict[str, Target]

_LEAST_SAVING = 2048  # Bytes. A quantized layer's entries in the header could take back a smaller one.


def _guessed_gains(plan: FilePlan, names: list[str]) -> dict[str, float]:
    return mixed.guessed_gains({name: plan.shapes[name] for name in names})


def _gains(plan: FilePlan, names: list[str]) -> dict[str, float]:
    """A layer that was not ranked counts as an ordinary one of its size."""
    ranked = {name: layer.sensitivity for name, layer in plan.statistics.items() if layer.sensitivity or layer.rankings}
    if not any(ranked.values()):
        return _guessed_gains(plan, names)
    usual = median(gain / math.prod(plan.shapes[name]) for name, gain in ranked.items())
    return {name: ranked.get(name, usual * math.prod(plan.shapes[name])) for name in names}


def _widen_within(plan: FilePlan, targets: Targets, better: Targets, gains: dict[str, float], limit: int) -> Targets:
    """`targets`, with those of `better` that gain most within the limit on the file's size."""
    costs = {name: plan.layer_bytes(name, better[name]) - plan.layer_bytes(name, targets[name]) for name in better}
    budget = limit - plan.output(targets).most_bytes
    while chosen := mixed.best_within(gains, costs, budget):
        raised = targets | {name: better[name] for name in chosen}
        # A larger file can have a larger header too, since its offsets have more digits.
        excess = plan.output(raised).most_bytes - limit
        if excess <= 0:
            return raised
        budget = sum(costs[name] for name in chosen) - excess
    return targets


def _steps_down(plan: FilePlan) -> Iterator[tuple[str, Target]]:
    """The mildest first: 8 bits for what still has 16, then fewer for the sensitive layers, middle blocks first."""
    sensitive = plan.rules.free_layers(Role.SENSITIVE)
    edges = [name for name in plan.rules.free_layers(Role.EDGE) if is_large(plan.shapes[name])]
    for names, format in ((sensitive, "fp8-tensor"), (edges, "fp8-tensor"), (sensitive, plan.recipe.main_formats[0])):
        gains = _guessed_gains(plan, names)
        for name in sorted(names, key=lambda name: gains[name] / math.prod(plan.shapes[name])):
            yield name, plan.rules.safe_for_stock(name, Target(format, exact_inputs=True))


def _describe_sizes(plan: FilePlan, output: Output) -> str:
    sizes: Counter[str] = Counter({f"{format} layers": size for format, size in output.quantized_bytes().items()})
    largest: dict[str, str] = {}
    for key, spec in sorted(output.checkpoint.tensors.items(), key=lambda item: -item[1].nbytes):
        name = key.removesuffix(".weight")
        if name in plan.rules.kept or (name in plan.sources and plan.rules.format_by_pattern(name)):
            kind = "layers that your patterns keep"
        elif name in plan.sources:
            kind = "layers that the rules leave out"
        else:
            kind = "convolutions, biases and other tensors that cannot be quantized"
        sizes[kind] += spec.nbytes
        largest.setdefault(kind, f" (the largest is {shortened(name, 80)})")
    return ", ".join(f"{size_text(size)} in {kind}{largest.get(kind, '')}" for kind, size in sizes.most_common())


def _narrow_to_fit(plan: FilePlan, targets: Targets, limit: int) -> Targets:
    targets, excess = dict(targets), plan.output(targets).most_bytes - limit
    for name, lower in _steps_down(plan):
        saving = plan.layer_bytes(name, targets[name]) - plan.layer_bytes(name, lower)
        if saving >= _LEAST_SAVING:
            targets[name], excess = lower, excess - saving
            if excess <= 0 and (excess := plan.output(targets).most_bytes - limit) <= 0:
                return targets
    output = plan.output(targets)
    if output.most_bytes <= limit:
        return targets
    cause = (
        f"At its smallest it still takes {output.most_bytes:,} bytes, over the target of {limit:,}: "
        f"{_describe_sizes(plan, output)}."
    )
    remedy = "Ask for at least that size, keep fewer layers, or name more with an include pattern."
    raise CheckpointError(plan.checkpoint.path, cause, remedy)


def mixed_targets(plan: FilePlan, smallest: Targets) -> Targets:
    """`smallest` is the model with the narrower format throughout."""
    rules, limit = plan.rules, plan.recipe.target_bytes
    narrow, wide = plan.recipe.main_formats
    bulk = {name: plan.sources[name] for name in rules.free_layers(Role.BULK) if smallest[name].format == narrow}
    better = {name: Target(wide) for name, source in bulk.items() if not source.is_narrow}
    gains = _gains(plan, list(better))
    if limit is None:
        return smallest | {name: better[name] for name in mixed.default_choice(bulk, gains)}
    if plan.output(smallest).most_bytes > limit:
        return _narrow_to_fit(plan, smallest, limit)
    targets = _widen_within(plan, smallest, better, gains, limit)
    if any(targets[name] != better[name] for name in better):
        return targets
    sensitive = [name for name in rules.free_layers(Role.SENSITIVE) if not plan.sources[name].is_quantized]
    return _widen_within(plan, targets, dict.fromkeys(sensitive, Target(AS_IS)), _guessed_gains(plan, sensitive), limit)
