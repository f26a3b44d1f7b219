import nbformat
import pytest
from jupyterlab.labapp import LabApp
from nbformat.sign import NotebookNotary

from decodekit_widgets.lab import main


@pytest.fixture(autouse=True)
def jupyter_data(tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path / "jupyter"))
    return str(tmp_path / "jupyter")


@pytest.mark.parametrize(
    "arguments",
    [
        "--port 8890 --no-browser folder",
        "--no-browser folder --port 8890",
        "--port=8890 --no-browser folder",
    ],
)
def test_an_options_value_is_not_taken_for_the_folder(arguments, tmp_path, monkeypatch):
    launched = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(LabApp, "launch_instance", launched.extend)
    main(arguments.split())
    assert launched[0] == f"--ServerApp.root_dir={tmp_path / 'folder'}"
    assert set(launched[2:]) == {"--port=8890", "--no-browser"}


def test_the_copies_are_trusted_and_a_file_that_was_there_is_not(tmp_path, jupyter_data):
    nbformat.write(nbformat.v4.new_notebook(), tmp_path / "02-sampling.ipynb")
    main([str(tmp_path), "--copy-only"])
    notary = NotebookNotary(data_dir=jupyter_data)
    notebooks = (nbformat.read(path, 4) for path in sorted(tmp_path.glob("0[12]*.ipynb")))
    assert list(map(notary.check_signature, notebooks)) == [True, False]


def test_the_command_copies_the_notebooks_and_overwrites_nothing(tmp_path, capsys):
    folder = tmp_path / "new folder"
    main([str(folder), "--copy-only"])
    assert len(list(folder.glob("*.ipynb"))) == 13
    (folder / "01-explore.ipynb").write_text("mine")
    (folder / "02-sampling.ipynb").unlink()
    main([str(folder), "--copy-only"])
    assert (folder / "01-explore.ipynb").read_text() == "mine"
    assert "Copied 1 of" in capsys.readouterr().out


def test_a_file_in_place_of_the_folder_is_explained(tmp_path, capsys):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(SystemExit):
        main([str(tmp_path / "file"), "--copy-only"])
    assert "cannot copy the notebooks" in capsys.readouterr().err
