import pytest

from tests.rules.node_tests import ONE_EXPANDED_IN, node_tests, outcome

SHARES = 8  # lets pytest-xdist spread the work without every worker listing the tests at start-up
# Each is refused with a message that says why; docs/coverage.md lists them.
REFUSED = {
    "test_averagepool_1d_dilations_same_lower",
    "test_averagepool_1d_dilations_same_upper",
    "test_identity_opt",
    "test_loop16_seq_none",
    "test_scan_sum",
}
# Their gradients are near 1e-9, which is below the rounding of the float32 terms that they are made of.
UNDECIDED = {f"test_sce_small_loss_float32_{reduction}_expanded" for reduction in ("none", "sum", "mean")}


@pytest.mark.parametrize("share", range(SHARES))
def test_onnx_node_tests_pass_finite_differences(share):
    tests = node_tests(ONE_EXPANDED_IN)
    assert len(tests) > 800
    outcomes = {test.name: outcome(test) for test in tests[share::SHARES]}
    expected = {
        name: "refused" if name in REFUSED else "undecided" if name in UNDECIDED else "passed" for name in outcomes
    }
    assert {name: found for name, found in outcomes.items() if found[0] != expected[name]} == {}
