import numpy as np
import pytest

import ort_ops
from ort_ops.ir import formulas
from ort_ops.ir.formulas import op
from ort_ops.ir.inspection import faults, listing, run_passes
from ort_ops.ir.redundancy import eliminate_common_subexpressions
from ort_ops.ir.rewriting import Miss, eliminate_dead_code, first_of, pattern, rewrite
from tests.helpers import linear, normal, predict, trainer


@pytest.fixture
def g():
    return ort_ops.Builder()


@pytest.fixture
def x(g):
    return g.input("x", "float32", ["n", 3])


def kinds(g):
    assert list(faults(g)) == []
    return [node.op_type for node in g.nodes if node.op_type != "Constant"]


def test_dead_code_goes_with_its_uses(g, x):
    g.Exp(g.Tanh(x))
    g.roots = {-x}
    eliminate_dead_code(g)
    assert kinds(g) == [node.op_type for node in x.uses] == ["Neg"]


def test_equal_nodes_merge_down_a_chain_but_other_settings_and_random_nodes_do_not(g, x):
    parts = [g.Softmax(x * 2, axis=axis) for axis in (0, 0, 1)] + [g.RandomUniformLike(x) * 0 for _ in range(2)]
    (y,) = g.roots = {g.Sum(*parts)}
    before = predict(g.model(y=y), x=normal(2, 3))
    eliminate_common_subexpressions(g)
    assert [kinds(g).count(each) for each in ("Softmax", "RandomUniformLike", "Mul")] == [2, 2, 3]
    np.testing.assert_array_equal(predict(g.model(y=y), x=normal(2, 3)), before)


def test_zeros_of_either_sign_are_different_constants(g, x):
    g.roots = {g.Sum(x / 0.0, x / -0.0)}
    eliminate_common_subexpressions(g)
    assert kinds(g).count("Div") == 2


def test_a_replaced_value_is_replaced_inside_bodies_too(g, x):
    hidden = g.Tanh(x)
    (y,) = g.roots = {g.If(x.sum() > 0, then_branch=lambda: [hidden * 2], else_branch=lambda: [-hidden])}
    rewrite(g, lambda node: g.Exp(x) if node.is_a("Tanh") else None)
    assert "Tanh" not in kinds(g)
    np.testing.assert_allclose(predict(g.model(y=y), x=np.ones((1, 3), np.float32)), 2 * np.e, rtol=1e-6)


def test_a_formula_binds_a_name_once_and_commutes_only_where_the_operator_does(g, x):
    gated, ratio = (formulas.formula(each) for each in (lambda a: a * op.Sigmoid(a), lambda a: a / op.Sigmoid(a)))
    assert gated.find(g.Sigmoid(x) * x) == gated.find(x * g.Sigmoid(x)) == ratio.find(x / g.Sigmoid(x)) == {"a": x}
    assert gated.find(x * g.Sigmoid(-x)) is None
    assert ratio.find(g.Sigmoid(x) / x) is None


def test_a_near_miss_changes_nothing_and_says_why(g, x):
    @pattern("Softplus", lambda a: op.Log(op.Exp(a) + 1))
    def softplus(a):
        if a is x:
            raise Miss("it reads an input")
        return g.Softplus(a)

    missed = g.Log(g.Exp(x) + 1)
    g.roots = {missed * g.Log(1 + g.Exp(-x)) * g.Log(2 + g.Exp(-x))}
    rewrite(g, first_of(softplus))
    assert [kinds(g).count(each) for each in ("Log", "Softplus")] == [2, 1]
    assert {node: remark.text for node, remark in g.remarks.items()} == {missed.producer: "Softplus: it reads an input"}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda g: g.nodes.reverse(), "before it is made"),
        (lambda g: g.nodes.pop(), "nothing makes the root"),
        (lambda g: g.nodes.append(g.nodes[0]), "not the one producer"),
        (lambda g: g.nodes[1].inputs.__setitem__(0, g.inputs["x"]), "stale"),
    ],
)
def test_the_verifier_names_the_pass_that_broke_the_graph(g, x, damage, message):
    g.roots = {-g.Tanh(x)}
    with pytest.raises(AssertionError, match=f"'careless'.*{message}"):
        run_passes({"idle": lambda g: None, "careless": damage}, g, g)


def test_the_listing_shows_bodies(g, x):
    g.If(g.input("flag", "bool", []), then_branch=lambda: [x * 2], else_branch=lambda: [x])
    assert "Mul('x', 2.0)" in next(line for line in listing(g) if line.startswith("    ") and "Mul" in line)


def test_the_graph_is_printed_after_the_passes_that_are_named(monkeypatch, capsys):
    monkeypatch.setenv("ORT_OPS_PRINT_AFTER", "loss,recognise")
    trainer(linear(), loss="mse")
    _, before, after = capsys.readouterr().err.split("# after ")
    assert before.startswith("loss\n") and "= MatMul('x', 'w')" in before
    assert after.startswith("recognise\n") and "= Linear('x', 'w', 'b'" in after
