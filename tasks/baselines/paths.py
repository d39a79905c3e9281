"""The ways from an example's node to its related rows: along one message type, or along two in turn."""

from itertools import chain, zip_longest

import numpy as np

from halograph.storage.schema import Schema
from halograph.storage.topology import Topology
from halograph.tasks.baselines.visible import Taken, Visible, Visits

Hops = tuple[int, ...]  # places among the schema's `messages`, from the example outwards

MOST_PATHS = 32  # of each length


def leads_to_one(schema: Schema, message: int) -> bool:
    """Whether it brings a row the one that it refers to."""
    kind = schema.messages[message]
    return kind.is_reverse and schema.edges[kind.edge_type].is_reference


def find_paths(schema: Schema, topology: Topology, node_type: int, visits: Visits) -> list[Hops]:
    """Those on which some of these examples see a row. Of very many, the ones that serve the most examples."""

    def in_use(listener: int, some: Visits) -> list[int]:
        heard = [at for at, each in enumerate(schema.messages) if schema.ends_of(each)[1] == listener]
        served = {at: np.count_nonzero(Visible.of(topology, some, at).counts) for at in heard}
        return sorted(filter(served.__getitem__, heard), key=lambda at: -served[at])[:MOST_PATHS]

    firsts, longer = in_use(node_type, visits), []
    for first in firsts:
        kind = schema.messages[first]
        seconds = in_use(schema.ends_of(kind)[0], follow(topology, visits, (first,)).onward)
        # All that a user's orders refer to as their user is that user.
        back = [at for at in seconds if leads_to_one(schema, at) and schema.messages[at].edge_type == kind.edge_type]
        longer.append([(first, second) for second in seconds if kind.is_reverse or second not in back])
    in_turns = [hops for hops in chain(*zip_longest(*longer)) if hops]
    return [(first,) for first in firsts] + in_turns[:MOST_PATHS]


def follow(topology: Topology, visits: Visits, hops: Hops) -> Taken:
    """The edges of the last hop. Their `owners` are places among `visits`."""
    owners = np.arange(len(visits))
    for message in hops:
        taken = Visible.of(topology, visits, message).latest(int(visits.most.max(initial=0)))
        owners, visits = owners[taken.owners], taken.onward
    return Taken(owners, taken.places, visits, taken.read)
