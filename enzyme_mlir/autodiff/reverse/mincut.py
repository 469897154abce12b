"""A minimum cut, by Dinic's algorithm."""

from __future__ import annotations

from collections import deque

SOURCE, SINK = 0, 1
INFINITE = 1 << 400


class Network:
    def __init__(self) -> None:
        self._edges: list[list[int]] = [[], []]
        # Edges come in pairs, so that `edge ^ 1` runs the other way.
        self._head: list[int] = []
        self._room: list[int] = []

    def node(self) -> int:
        self._edges.append([])
        return len(self._edges) - 1

    def connect(self, tail: int, head: int, capacity: int) -> None:
        if capacity:
            for start, end, room in ((tail, head, capacity), (head, tail, 0)):
                self._edges[start].append(len(self._head))
                self._head.append(end)
                self._room.append(room)

    def sink_side(self) -> set[int]:
        """Return the nodes on the sink's side of the minimum cut that is nearest to the sink."""
        while SOURCE in (distance := self._distances()):
            self._saturate(distance)
        return set(distance)

    def _distances(self) -> dict[int, int]:
        """Return how far each node is from the sink, along edges that have room."""
        distance, queue = {SINK: 0}, deque([SINK])
        while queue:
            node = queue.popleft()
            for edge in self._edges[node]:
                if self._room[edge ^ 1] and self._head[edge] not in distance:
                    distance[self._head[edge]] = distance[node] + 1
                    queue.append(self._head[edge])
        return distance

    def _saturate(self, distance: dict[int, int]) -> None:
        """Push flow along paths that approach the sink at every step, until none has room."""
        untried = {node: list(self._edges[node]) for node in distance}
        path: list[int] = []
        while True:
            node = self._head[path[-1]] if path else SOURCE
            if node == SINK:
                amount = min(self._room[edge] for edge in path)
                for edge in path:
                    self._room[edge] -= amount
                    self._room[edge ^ 1] += amount
                path.clear()
            elif not untried[node]:
                if not path:
                    return
                untried[self._head[path.pop() ^ 1]].pop()
            else:
                edge = untried[node][-1]
                ahead = distance.get(self._head[edge])
                # Every step from the source is tried, whatever its distance: that saves phases.
                closer = ahead is not None and (node == SOURCE or ahead == distance[node] - 1)
                if self._room[edge] and closer and self._head[edge] != SOURCE:
                    path.append(edge)
                else:
                    untried[node].pop()
