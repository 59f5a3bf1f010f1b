import json

import numpy as np
import pytest

import sepdask as sd
from sepdask.jobs.measure.regions import Structure, Structures

TREE = {
    997: Structure("root", "root"),
    8: Structure("Grey, or matter", "grey", 997),
    614454277: Structure("Supraoculomotor", "Su3", 8),
}
PATHS = {997: [997], 8: [997, 8], 614454277: [997, 8, 614454277]}
FLAT = [{"id": n, "name": s.name, "acronym": s.acronym} for n, s in TREE.items()]
NESTED = FLAT[0] | {"parent_structure_id": None, "children": [FLAT[1] | {"children": FLAT[2:]}]}
LISTS = {
    "allen.json": json.dumps({"success": True, "msg": [NESTED]}),
    "brainglobe.json": json.dumps([s | {"structure_id_path": PATHS[s["id"]]} for s in FLAT]),
    "brainglobe.csv": "acronym,id,name,structure_id_path,parent_structure_id\n"
    "root,997,root,/997/,\n"
    'grey,8,"Grey, or matter",/997/8/,997.0\nSu3,614454277,Supraoculomotor,/997/8/614454277/,8.0\n',
    "excel.csv": "\ufeffMy atlas\r\n\r\nID;Name;Acronym;Parent ID\r\n997;root;root;-1\r\n"
    "8; Grey, or matter;grey;997\r\n;;;\r\n614454277;Supraoculomotor;Su3;8\r\n",
}


@pytest.mark.parametrize("name", LISTS)
def test_each_kind_of_list_gives_the_same_tree(name, tmp_path):
    (tmp_path / name).write_bytes(LISTS[name].encode())
    assert Structures.read(tmp_path / name, has_atlas=True).by_id == TREE


def test_parents_total_themselves_and_all_below():
    sums = {0: np.array([1]), 8: np.array([10]), 614454277: np.array([100]), 5: np.array([7])}
    with pytest.warns(sd.SepdaskWarning, match="such as 5"):
        totals = Structures(TREE).with_parents(sums)
    assert totals == {0: 1, 5: 7, 8: 110, 997: 110, 614454277: 100}
    assert Structures(TREE).describe([8, "all"])["parent_region"].tolist() == ["997", ""]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "id,name,parent\n1,a,2\n2,b,1\n", "its own ancestor"),
        ("a.csv", "id,name\n1,a\n1,b\n", "twice"),
        ("a.csv", "id,name\n1,a\nx,b\n", "Line 3 .* its id is 'x'"),
        ("a.csv", "id,name\n1,a,b\n", "3 cells"),
        ("a.csv", "1,a\n", "headings for id and name"),
        ("a.json", '[{"id": 1}]', "not a structure list"),
    ],
)
def test_a_bad_list_is_refused_with_the_cause(name, text, message, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(sd.InputError, match=message):
        Structures.read(tmp_path / name, has_atlas=True)
