import pytest

from hookedmesa import InputError
from hookedmesa.csv_files import read_rows


def test_a_point_beside_a_comma_is_refused_with_its_cause(tmp_path):
    (path := tmp_path / "table.csv").write_text('steps,score\n"999,424",0.68\n')
    [row] = read_rows(path, ["score"])
    with pytest.raises(InputError, match="another number has a comma"):
        row.number("score")
