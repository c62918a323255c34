"""What each key on the way from the root of a tree to a state means.

A path is only the text of the keys. A *route* also records where each key comes from, which tells
a name that the user chose from one that Optax added. Take

    tx = optax.partition({"body": optax.chain(optax.scale_by_adam(), ema())}, labels)
    tree = Run(step=0, opt_state={"actor": tx.init(params)})

The route to the EMA's state is:

    key             kind    the key is
    "opt_state"     FIELD   a field of the NamedTuple `Run`
    "actor"         NAME    a key of the user's dict
    "inner_states"  INNER   the field in which `partition` keeps what it wraps
    "body"          LABEL   a label of `partition`
    "inner_state"   INNER   the field of the `MaskedState` that `partition` puts around each label
    "1"             INDEX   a position in the chain
"""

import collections
import enum
from typing import NamedTuple, TypeAlias

from optax_ema._common.types import Path, PyTree
from optax_ema._state.classes import Role, StateClass

# The field in which the state of `optax.partition` keeps a dict with a state for each label.
PARTITION_FIELD = "inner_states"


class KeyKind(enum.Enum):
    """Where a key comes from."""

    NAME = enum.auto()  # A key of a dict or of a `named_chain`, or an attribute of a dataclass.
    INDEX = enum.auto()  # A position in a sequence, or any key that is a number.
    LABEL = enum.auto()  # A label of `optax.partition`.
    INNER = enum.auto()  # A field of a state or a holder that has `Role.INNER`.
    FIELD = enum.auto()  # Any other field of a state or a holder.


class RouteKey(NamedTuple):
    """One key on the way to a state.

    Attributes:
        key: The key, as text.
        kind: Where it comes from.
        keeps_order: Whether the order of this key and its siblings can be relied on. It cannot in
            a plain dict, whose keys JAX and Orbax sort, unless they are indices or labels.
    """

    key: str
    kind: KeyKind
    keeps_order: bool

    @property
    def is_named_chain_key(self) -> bool:
        """Whether it names a member of a live `optax.named_chain`."""
        return self.kind is KeyKind.NAME and self.keeps_order


Route: TypeAlias = tuple[RouteKey, ...]


def path_of(route: Route) -> Path:
    """Returns the text of a route's keys."""
    return tuple(route_key.key for route_key in route)


def route_to_child(route: Route, node: PyTree, node_class: StateClass | None, key: str) -> Route:
    """Returns the route to one child of a node.

    Args:
        route: The route to the node.
        node: The node.
        node_class: Its class if its keys are the fields of a state or a holder, and else None.
        key: The child's key.
    """
    is_ordered = isinstance(node, tuple | collections.OrderedDict)
    if node_class is not None and node_class.roles.get(key) is Role.INNER:
        last = RouteKey(key, KeyKind.INNER, keeps_order=is_ordered)
    elif node_class is not None:
        last = RouteKey(key, KeyKind.FIELD, keeps_order=is_ordered)
    elif route and route[-1].key == PARTITION_FIELD:
        last = RouteKey(key, KeyKind.LABEL, keeps_order=True)
    elif key.isdecimal():
        last = RouteKey(key, KeyKind.INDEX, keeps_order=True)
    else:
        last = RouteKey(key, KeyKind.NAME, keeps_order=is_ordered)
    return (*route, last)
