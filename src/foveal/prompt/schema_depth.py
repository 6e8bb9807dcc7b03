"""Bounds how deeply llguidance recurses to compile a schema. Too deep a one would overflow its stack.

It follows each $ref where it first meets it, and never one that it is already inside. So the depth is that
of the longest chain of references without a repeat. That is hard to find, so an upper bound stands in.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

from foveal.errors import RequestError

MAX_LEVELS = 384  # a level takes up to 5 KB of stack, and some systems give a thread only 2 MB
_NAMES_A_LEVEL = 14  # it also recurses over an object's properties, in smaller frames
_DEFINITIONS = ("$defs", "definitions")
_BY_NAME = ("properties", "patternProperties", "dependentSchemas")
_HUB_COUNTS = (0, 1, 2, 4, 8, 16)
_ROOT = ""

Node = dict[str, Any]


class _Target(NamedTuple):
    """The part of a schema that a reference names."""

    references: set[str]
    to_reference: int  # the levels down to its deepest reference
    height: int


def check_levels(schema: Node) -> None:
    """`schema` is plain JSON, and its own nesting has been checked."""
    # allOf can merge the properties of many objects into one, and const lists them without that keyword.
    names = set[str]()
    for node, _ in _all_nodes(schema):
        names.update(node, map(str, required if isinstance(required := node.get("required"), list) else ()))
    room = MAX_LEVELS - len(names) // _NAMES_A_LEVEL
    if not any(each <= room for each in _bounds(schema)):
        raise RequestError(
            f"The schema can be nested more than {MAX_LEVELS} levels deep once each $ref is followed, where "
            f"every {_NAMES_A_LEVEL} different names in it count as one more level. "
            "Shorten its chains of $ref, or leave properties out."
        )


def _bounds(schema: Node) -> Iterator[int]:
    """Upper bounds on the depth. Any one of them is safe."""
    nodes = list(_all_nodes(schema))
    referring = [level for node, level in nodes if isinstance(node.get("$ref"), str)]
    yield sum(referring) + max(level for _, level in nodes)  # as if a chain could take every reference
    if _changes_base(schema, [node for node, _ in nodes]) or not (targets := _targets(schema)):
        return
    last = max(each.height for each in targets.values())
    links = Counter(name for each in targets.values() for name in each.references)
    links.update({name: len(each.references) for name, each in targets.items()})
    # Most cycles of a recursive schema pass through a few hubs, such as "any expression". A chain passes
    # each hub once, so they cut it into stretches that avoid them all.
    for count in _HUB_COUNTS:
        hubs = {name for name, _ in links.most_common(count)}
        through_hubs = sum(targets[name].to_reference for name in hubs)
        yield through_hubs + (len(hubs) + 1) * _longest_chain(targets, targets.keys() - hubs) + last


def _all_nodes(schema: Node) -> Iterator[tuple[Node, int]]:
    """Every JSON object with its level, whether or not it stands where a schema does."""
    waiting: list[tuple[Any, int]] = [(schema, 0)]
    while waiting:
        value, level = waiting.pop()
        if isinstance(value, dict):
            yield value, (level := level + 1)
            value = list(value.values())
        waiting += [(each, level) for each in value if isinstance(each, dict | list)]


def _changes_base(schema: Node, nodes: Collection[Node]) -> bool:
    """Whether an inner part has an id of its own, which changes what the references inside it mean."""
    is_draft_4 = any("draft-04" in str(each["$schema"]) for each in nodes if "$schema" in each)
    keys = ("$id", "id") if is_draft_4 else ("$id",)
    ids = (each.get(key) for each in nodes if each is not schema for key in keys)
    return any(isinstance(each, str) and not each.startswith("#") for each in ids)


def _targets(schema: Node) -> dict[str, _Target] | None:
    """What each reference names. None unless all are JSON pointers, with one spelling for each target."""
    targets = {_ROOT: _measured(schema)}
    waiting, seen = list(targets[_ROOT].references), set[int]()
    while waiting:
        if (reference := waiting.pop()) == _ROOT:
            return None
        if reference not in targets:
            node = _pointed_at(reference, schema)
            if node is None or id(node) in seen:
                return None
            seen.add(id(node))
            targets[reference] = _measured(node)
            waiting += targets[reference].references
    return targets


def _pointed_at(reference: str, schema: Node) -> Node | None:
    start, *steps = unquote(reference).split("/")
    value: Any = schema if start == "#" and reference.startswith("#") else None
    for step in steps:
        if isinstance(value, list):
            value = {str(at): each for at, each in enumerate(value)}
        value = value.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(value, dict) else None
    return {} if isinstance(value, bool) else value if isinstance(value, dict) else None


def _measured(target: Node) -> _Target:
    references, to_reference, height = set[str](), 0, 0
    waiting: list[tuple[Any, int]] = [(target, 0)]
    while waiting:
        value, level = waiting.pop()
        if isinstance(value, dict):
            height = max(height, level := level + 1)
            if isinstance(value.get("$ref"), str):
                references.add(value["$ref"])
                to_reference = max(to_reference, level)
            value = [
                list(each.values()) if key in _BY_NAME and isinstance(each, dict) else each
                for key, each in value.items()
                if key not in _DEFINITIONS
            ]
        waiting += [(each, level) for each in value if isinstance(each, dict | list)]
    return _Target(references, to_reference, height)


def _longest_chain(targets: Mapping[str, _Target], names: set[str]) -> int:
    """A chain that enters a group of targets which all lead to each other is taken to visit them all."""
    links = {name: targets[name].references & names for name in names}
    longest: dict[str, int] = {}
    for group in _strong_components(links):
        after = max((longest.get(each, 0) for name in group for each in links[name]), default=0)
        longest |= dict.fromkeys(group, after + sum(targets[name].to_reference for name in group))
    return max(longest.values(), default=0)


def _strong_components(links: Mapping[str, set[str]]) -> Iterator[list[str]]:
    """Kosaraju's algorithm. Each component comes after those that it leads to."""
    backwards: dict[str, set[str]] = {name: set() for name in links}
    for name, others in links.items():
        for each in others:
            backwards[each].add(name)
    seen = set[str]()
    finished = [each for name in links for each in _depth_first(name, backwards, seen)]
    seen.clear()
    for name in reversed(finished):
        if component := list(_depth_first(name, links, seen)):
            yield component


def _depth_first(start: str, links: Mapping[str, set[str]], seen: set[str]) -> Iterator[str]:
    """The new names that `start` leads to, each as the search leaves it."""
    path = [] if start in seen else [(start, iter(links[start]))]
    seen.add(start)
    while path:
        following = next((each for each in path[-1][1] if each not in seen), None)
        if following is None:
            yield path.pop()[0]
        else:
            seen.add(following)
            path.append((following, iter(links[following])))
