import io

import numpy as np
import pandas as pd
import pytest

import sepdask as sd


def test_a_table_in_a_store_replaces_only_its_own(s3, bucket):
    out, table = f"{bucket}/out", f"{bucket}/tables/a.csv"
    for count in (3, 5):
        report = sd.label_objects(np.eye(count, dtype=bool), out, table=table, overwrite=True)
        assert report.table == table
        assert len(pd.read_csv(io.BytesIO(s3.cat_file(table)))) == count
    s3.pipe_file(table, b"edited")
    for place, message in [(table, "has been edited"), (f"{out}/a.csv", "would lie inside")]:
        with pytest.raises(sd.InputError, match=message):
            sd.label_objects(np.eye(5, dtype=bool), out, table=place)
    assert s3.cat_file(table) == b"edited"
