"""The grammar of case selectors."""

import pytest

from pipeline import PipelineError
from pipeline.io.selection import select_cases


def test_selectors_match_names_indices_ranges_and_files(tmp_path):
    cases = ["001", "008", "010", "b", "a"]
    (tmp_path / "list.txt").write_bytes(b"\xef\xbb\xbf010\r\n\r\n b \r\n")
    assert select_cases(cases, ["010", 0]) == ["001", "010"]
    assert select_cases(cases, "list.txt", allow_relative_paths=True) == ["010", "b"]
    assert select_cases(cases, "~list.txt", allow_relative_paths=True) == ["001", "008", "a"]
    assert select_cases(cases, ["1:", "~a"]) == ["008", "010", "b"]
    with pytest.raises(PipelineError, match="name of one case and the index of another"):
        select_cases(["1", "2", "3"], [1])
    with pytest.raises(PipelineError, match="line 3: there is no case 'b'"):
        select_cases(["010"], "list.txt", allow_relative_paths=True)
