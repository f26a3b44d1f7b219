import pytest

from decodekit_widgets.lab import main


def test_the_command_copies_the_notebooks_and_overwrites_nothing(tmp_path, capsys):
    folder = tmp_path / "new folder"
    main([str(folder), "--copy-only"])
    assert len(list(folder.glob("*.ipynb"))) == 8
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
