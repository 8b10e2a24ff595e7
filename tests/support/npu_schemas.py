"""Runs on a forked rank: the double's operators, behind torch's dispatcher with the wheel's own schemas."""

import sys

import torch

from tests.support import torch_npu_double


def _behind_schema(operator, checked):
    def call(*args, **kwargs):
        # It raises unless the names, the order and the types fit.
        bound = torch._C._jit_resolve_packet(checked._qualified_op_name, *args, **kwargs)
        result = operator(*args, **kwargs)
        assert bound == "default" and len(checked.default._schema.returns) == _count(result)
        return result

    return call


def _count(result):
    return len(result) if isinstance(result, tuple) else int(result is not None)


def self_test_through(worker, schemas):
    """(findings, the operators' calls, what a wrong keyword gives)"""
    library, module = torch.library.Library("npu", "DEF"), sys.modules["torch_npu"]
    for schema in schemas:
        name = library.define(schema)
        setattr(module, name, _behind_schema(torch_npu_double.OPERATORS[name], getattr(torch.ops.npu, name)))
    findings = worker.self_test("bfloat16", quick=True)
    try:
        module.npu_rms_norm(torch.ones(1, 2), torch.ones(2), eps=1e-6)
    except RuntimeError as error:
        return findings, torch_npu_double.CALLS, str(error)
    return findings, torch_npu_double.CALLS, ""
