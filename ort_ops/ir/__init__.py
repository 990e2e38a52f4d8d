"""The graph that every pass works on: values and nodes, their shapes, the operator table and the pattern driver."""

from ort_ops.ir.dims import Shape, Symbol
from ort_ops.ir.graph import Graph
from ort_ops.ir.operator import DOMAIN, INTERNAL_DOMAIN, Operator, Port, ValueCheck, define
from ort_ops.ir.queries import made_by, only_reader
from ort_ops.ir.rewriting import Miss, Results, eliminate_dead_code, first_of, pattern, rewrite
from ort_ops.ir.table import Gradients, Kind, expansion, rule
from ort_ops.ir.value import Body, Node, Value, all_nodes, live_nodes, origin
