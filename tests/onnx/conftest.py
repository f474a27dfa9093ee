import pytest


@pytest.fixture
def compiled_graphs(device, monkeypatch):
    """A list that gains each graph which the device compiles."""
    graphs, compile_graph = [], type(device).compile

    def noting(self, graph, *others):
        graphs.append(graph)
        return compile_graph(self, graph, *others)

    monkeypatch.setattr(type(device), "compile", noting)
    return graphs
