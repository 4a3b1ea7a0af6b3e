"""torch_geometric's layers, with one norm a graph, against a loop over the graphs."""

import pytest
import torch
from torch import nn

import purepen
from tests.core.routes import draw, input_gradient
from tests.docs.test_docs import blocks
from tests.torch.critics.checks import assert_same

pytestmark = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch_geometric needs it to import")


def test_the_recipe_trains_its_layer():
    namespace = {"purepen": purepen, "torch": torch}
    exec(*blocks("frameworks.md", "python geometric"), namespace)
    assert all(parameter.grad.any() for parameter in namespace["layer"].parameters())


@pytest.mark.parametrize("layer", ["GCNConv", "GATConv"])
@pytest.mark.parametrize("inputs", [3, -1], ids=["sized", "lazy"])
@pytest.mark.parametrize("per_node", [False, True], ids=["a score a graph", "a score a node"])
@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_one_norm_a_graph(layer, inputs, per_node, backend):
    import torch_geometric as geometric

    model = nn.ModuleList(
        [getattr(geometric.nn, layer)(width, 4) for width in (inputs, min(inputs, 0) or 4)]
    ).double()
    graphs = [
        geometric.data.Data(draw(n, 3), torch.randint(n, (2, 2 * n)), fake=draw(n, 3)) for n in (2, 6, 1, 3)
    ]
    batch, alpha = geometric.data.Batch.from_data_list(graphs), torch.rand(4, dtype=torch.float64)

    def critic(model, x, edges, owners):
        scores = model[1](model[0](x, edges).tanh(), edges).tanh()
        return scores if per_node else geometric.nn.global_add_pool(scores, owners)

    options = {"args": (batch.edge_index, batch.batch), "segments": batch.ptr.diff(), "backend": backend}
    value = purepen.penalty(critic, model, batch.x, batch.fake, alpha=alpha, **options)

    def by_hand(graph, alpha):
        point = torch.lerp(graph.fake, graph.x, alpha)
        return (input_gradient(lambda x: critic(model, x, graph.edge_index, None), point)[1].norm() - 1) ** 2

    expected = sum(map(by_hand, graphs, alpha)) / 4
    found, wanted = (
        torch.autograd.grad(v, list(model.parameters()), materialize_grads=True) for v in (value, expected)
    )
    assert_same((value, found), (expected, wanted))
