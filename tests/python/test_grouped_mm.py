"""turnout.torch.grouped_mm against PyTorch's, and against a float64 reference."""

import pytest
import torch
from layers import LAYOUTS, TOLERANCE, assert_near, assert_same, relaid, results, saved_bytes
from operators import FORMS, operands
from turnout.torch import grouped_mm


def reference(a, b, offs):
    at = torch.arange(a.shape[0 if b.dim() == 3 else 1])
    starts = torch.cat([offs.new_zeros(1), offs])[:-1]
    member = ((at >= starts[:, None]) & (at < offs[:, None])).double()
    equation = "gm,mk,gkn->mn" if b.dim() == 3 else "gk,mk,kn->gmn"
    return torch.einsum(equation, member, a.double(), b.double())


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "shape",
    [{}, {"sizes": (0, 0)}, {"sizes": ()}, {"sizes": (0,), "spare": 0}]
    + [{axis: size} for axis in ("outer", "columns") for size in (0, 1)],
    ids=str,
)
def test_it_matches_the_reference(form, dtype, shape):
    given = operands(form, dtype, **shape)
    assert_near(results(grouped_mm, given), results(reference, given), TOLERANCE[dtype])


@pytest.mark.parametrize("form", FORMS)
def test_it_matches_pytorch(form):
    given = operands(form, sizes=(8, 0, 24), spare=0, outer=16, columns=8)

    def theirs(a, b, offs):
        return torch.nn.functional.grouped_mm(a, b, offs=offs)

    assert_near(results(grouped_mm, given), results(theirs, given), 5e-6)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_changes_no_bit(form, layout):
    given = operands(form, torch.bfloat16)
    changed = {name: relaid(value, layout) for name, value in given.items()}
    assert_same(results(grouped_mm, changed), results(grouped_mm, given))


@pytest.mark.parametrize("form", FORMS)
def test_first_and_second_derivatives_match_finite_differences(form):
    given = tuple(operands(form, torch.float64, (2, 0, 3), 1, 3, 2).values())
    assert torch.autograd.gradcheck(grouped_mm, given, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(grouped_mm, given)


@pytest.mark.parametrize("form", FORMS)
def test_autocast(form):
    given = operands(form)
    with torch.autocast("cpu", torch.bfloat16):
        got = results(grouped_mm, given)
    assert [tensor.dtype for tensor in got] == [torch.bfloat16, torch.float32, torch.float32]
    assert_near(got, results(reference, given), TOLERANCE[torch.bfloat16])


def test_rows_past_the_last_group_are_never_read():
    given = operands("rows")
    want = results(grouped_mm, given)
    given["a"].detach()[-3:] = torch.nan
    assert_same(results(grouped_mm, given), want)


def test_frozen_matrices_do_not_keep_the_rows():
    a, b, offs = operands("rows").values()
    assert saved_bytes(lambda: grouped_mm(a, b.detach(), offs), [b, offs]) == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("offs", lambda _: torch.tensor([5, 0, 17, 1]), "offs fall from 5 to 0 .* not sizes"),
        ("offs", lambda t: t - 6, "offs fall from 0 to -1"),
        ("offs", lambda t: t + 4, "offs end at 27, but there are only 26"),
        ("offs", lambda t: t.float(), "offs is torch.float32"),
        ("offs", lambda t: t[None], "offs has shape"),
        ("offs", lambda _: None, "offs must be a tensor"),
        ("a", lambda t: t[None], "a has shape"),
        ("b", lambda t: t.mT, "b has shape"),
        ("b", lambda t: t.to("meta"), "b is on meta"),
    ],
)
def test_bad_input_is_refused_by_name(form, dtype, name, change, words):
    given = operands(form, dtype)
    with pytest.raises((TypeError, ValueError), match=words):
        grouped_mm(**given | {name: change(given[name])})
