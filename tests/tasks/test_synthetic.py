from collections import Counter

from fedseg.support.tables import read_table
from fedseg.tasks.brats import synthetic


def test_demo_cohort_has_the_clients_of_fets_2021(tmp_path, monkeypatch):
    has_enhancing_by_case = {}

    def record_case(directory, _scanner, has_enhancing):
        has_enhancing_by_case[directory.name] = has_enhancing

    monkeypatch.setattr(synthetic, "write_case", record_case)
    rows = read_table(synthetic.write_cohort(tmp_path) / "partitioning_2.csv")
    clients = {row["Subject_ID"]: int(row["Partition_ID"]) for row in rows}
    assert (len(clients), clients.keys()) == (341, has_enhancing_by_case.keys())
    unseen = {case: client for case, client in clients.items() if client <= 12 and client != 11}
    assert (len(unseen), len(set(unseen.values()))) == (84, 11)
    assert Counter(client for case, client in unseen.items() if not has_enhancing_by_case[case]) == {9: 4, 10: 2, 12: 4}
