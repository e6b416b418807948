"""Times, experiments and rays in tables."""

import pytest
from problem_files import WORLD, write

from bayes_fem.errors import InputError, ModelWarning
from bayes_fem.io.tables import read_points, read_rays, read_table, select_points
from bayes_fem.io.tabular.columns import Columns
from bayes_fem.io.tabular.roles import dimension_of, further_roles


@pytest.fixture
def saved(shared_tmp_path):
    def save(text):
        write(shared_tmp_path / "table.csv", text)
        return shared_tmp_path / "table.csv"

    return save


@pytest.mark.parametrize(
    ("header", "columns"),
    [
        ("x,y,t,T", {}),
        ("x,y,Time (s),T", {}),
        ("X,Y,t [h],head", {}),
        ("X,Y,T,VALUE", {}),
        ("x,y,h,T", {"t": "h"}),
    ],
)
def test_the_times_are_neither_values_nor_a_temperature(saved, header, columns):
    path = saved(f"{header}\n0.5,1,10,300.5\n2,0.25,20.5,290\n")
    found = read_points(path, WORLD, 2, columns, values=True, timed=True)
    assert (found.times.tolist(), found.values.tolist()) == ([10, 20.5], [300.5, 290])
    table = read_table(path, WORLD)
    besides = further_roles(table, columns, timed=True, experiments=True).values()
    assert dimension_of(Columns(table), {}, [], values=True, besides=besides) == 2


def test_times_can_be_converted_and_enter_a_trend(saved):
    table = read_table(saved("x,minutes,value\n1,2,3.5\n2,,4.5\n3,4,5.5\n"), WORLD)
    found = select_points(table, 1, {"t": "60*minutes"}, values=True, timed=True, covariates=["t"])
    assert found.times.tolist() == found.covariates[:, 0].tolist() == [120, 240]
    assert found.skipped == (3,)


def test_experiments_are_names(saved):
    path = saved("Experiment,x,y,u\n left ,1,2,3.5\n2.0,2,3,4.5\n2,2,4,1.5\nNA,3,4,5.5\n")
    with pytest.warns(ModelWarning, match="skipped 1 row"):
        found = read_points(path, WORLD, 2, values=True, experiments=True)
    assert found.experiments.tolist() == ["left", "2", "2"]
    assert (found.values.tolist(), found.source.unused) == ([3.5, 4.5, 1.5], ())
    plain = read_points(saved("x,y,u\n1,2,3.5\n"), WORLD, 2, values=True, experiments=True)
    assert plain.experiments is None
    with pytest.raises(InputError, match=r"line 2.*'left' differs from 'LEFT'"):
        read_points(
            saved("experiment,x\nleft,1\nLEFT,2\n"), WORLD, 1, values=False, experiments=True
        )


@pytest.mark.parallel
def test_rays_have_two_ends(saved):
    flat = read_rays(saved("x1,x2,y1,y2,delay,sd\n0,1,2,3,4.5,0.1\n"), WORLD, values=True)
    assert (flat.starts.tolist(), flat.ends.tolist()) == ([[0, 2]], [[1, 3]])
    assert (flat.values.tolist(), flat.sd.tolist()) == ([4.5], [0.1])
    with pytest.warns(ModelWarning, match="line 3"):
        solid = read_rays(
            saved("x1,y1,x2,y2,z1,z2,value\n0,1,2,3,4,5,6\n0,1,2,3,4,,6\n"), WORLD, values=True
        )
    assert (solid.starts.tolist(), solid.ends.tolist()) == ([[0, 1, 4]], [[2, 3, 5]])


@pytest.mark.parametrize(
    ("read", "header", "columns", "options", "words"),
    [
        (read_points, "x,y,T,a,b", {}, {"timed": True}, 'columns = {t = "T"}'),
        (read_points, "x,y,t,time,b", {}, {"timed": True}, "could be any of"),
        (read_points, "x,y,t,a,value", {"t": "t"}, {}, "the model is steady"),
        (read_points, "x,y,t,a,value", {"experiment": "a"}, {}, "only one experiment"),
        (read_rays, "x1,y1,x2,a,value", {}, {}, "no column is named 'y2'"),
        (read_rays, "x1,y1,x2,y2,value", {"z1": "x1"}, {}, "the mesh is 2D"),
        (read_rays, "lon1,y1,x2,y2,value", {"x1": "lon1"}, {}, "are not lengths"),
    ],
)
def test_a_role_that_cannot_be_filled_is_refused(saved, read, header, columns, options, words):
    with pytest.raises(InputError) as caught:
        read(saved(f"{header}\n1,2,3,4,5\n"), WORLD, 2, columns, values=True, **options)
    assert words in str(caught.value)
