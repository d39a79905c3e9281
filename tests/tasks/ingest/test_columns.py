import pytest

from support.ingesting import edges_of, features_of, labels_of

EDGE = "src,dst\n1,2\n"
WIDE = "id,name,f_a,f_b,f_c,age,label\n1,ann,1,2,3,4,x\n2,bo,5,6,7,8,y\n"


@pytest.mark.parametrize(
    "text",
    [
        "target,source,kind\nb,a,x",
        "To,From,kind\nb,a,x",
        ":END_ID(User),:START_ID(User),:TYPE\nb,a,KNOWS",
        "~id,~to,~from,~label\ne1,b,a,knows",
        "_end,_start,_type\nb,a,KNOWS",
        "targetNodeId,sourceNodeId,relationshipType\nb,a,x",
        ",dst,src\n0,b,a",
        "dst,other\nb,a",
        "# ToNodeId\tFromNodeId\nb\ta",
    ],
)
def test_common_edge_columns_need_no_settings(load, text):
    assert set(edges_of(load(text))) == {("a", "b")}


@pytest.mark.parametrize(
    "header", ["age:int,personId:ID(Person),:LABEL,class:string", "age:Int,~id,~label,Label", "AGE,Node ID,type,LABEL"]
)
def test_common_node_columns_need_no_settings(load, header):
    graph = load(EDGE, f"{header}\n30,2,Person,x\n40,1,Person,y\n")
    assert (features_of(graph).tolist(), labels_of(graph)) == ([[40], [30]], ["y", "x"])


@pytest.mark.parametrize(
    ("features", "first_row"),
    [
        ("auto", [1, 2, 3, 4]),
        ("f_*", [1, 2, 3]),
        (("AGE", 2), [4, 1]),
        (("3..-2",), [2, 3, 4]),
        (("f_b..label",), [2, 3, 4]),
        (("*",), [0, 1, 2, 3, 4]),
    ],
)
def test_features_by_name_position_range_and_pattern(load, features, first_row):
    assert features_of(load(EDGE, WIDE, node={"features": features}))[0].tolist() == first_row


def test_a_label_that_is_switched_off_does_not_become_a_feature(load):
    graph = load(EDGE, "id,age,label\n1,30,0\n2,40,1\n", node={"label": None})
    assert (graph.classes, graph.raw_width) == ((), 1)


@pytest.mark.parametrize("corner", ["", "#", "Unnamed: 0"])
def test_row_numbers_addresses_and_dates_are_no_features(load, corner):
    graph = load(EDGE, f"{corner},id,ip,at,age\n0,1,10.0.0.1,01.02.2024,30\n1,2,10.0.0.2,02.02.2024,40\n")
    assert features_of(graph).tolist() == [[30], [40]]


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        ({"label": "lable"}, "Did you mean 'label'? Correct data.nodes.label"),
        ({"features": ("g_*",)}, "'g_*' matches no column"),
        ({"features": (7,)}, "no position 7"),
        ({"split": "split"}, "no column 'split'"),
        ({"label": "id"}, "both the column 'id'"),
    ],
)
def test_a_wrong_column_is_named(load, node, expected):
    assert expected in load.refusal(EDGE, WIDE, node=node)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("user,item,rating\n1,2,3\n", "Set data.edges.src and data.edges.dst"),
        ("from,source,to\n1,web,2\n", "Set data.edges.src"),
        ("dst,src,src\n1,2,3\n", "'src', 'src'"),
        (":START_ID(User),:END_ID(Film)\n1,1\n", "two id spaces"),
    ],
)
def test_unclear_edge_columns_are_refused(load, text, expected):
    assert expected in load.refusal(text)
