import types

import pytest

from widelimit._cli import main


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs the command in this process, in a scratch folder that holds x.csv."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    (tmp_path / "x.csv").write_text("a,b,label\n1,2,u\n-1,0.5,v\n3,1,u\n")

    def command(*arguments, status=0):
        with pytest.raises(SystemExit) as ended:
            main([str(each) for each in arguments])
        out, err = capsys.readouterr()
        assert ended.value.code == status, err
        return types.SimpleNamespace(out=out, err=err)

    return command
