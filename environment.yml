name: decodekit
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - anywidget>=0.9.18
  - ipywidgets>=8.1
  - jinja2>=3.1
  - jupyterlab>=4.4
  - matplotlib-base>=3.9
  - numpy>=2
  - pandas>=2.2
  - pytorch-cpu>=2.13
  - sacrebleu>=2.4
  - safetensors>=0.6
  - tqdm>=4.66
  - transformers>=5.17,<6
  # For the tests
  - hypothesis
  - nbval
  - pytest
  - pytest-timeout
  - pytest-xdist
  - scipy
  - pip
  - pip:
      - -e .[test]
