name: decodekit
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - anywidget>=0.9.18,<1
  - ipywidgets>=7.7.1,<9
  - jinja2>=3.1,<4
  - jupyter_core>=5
  - jupyter_server>=2
  - jupyterlab>=4.4,<5
  - matplotlib-base>=3.9,<4
  - nbformat>=5
  - numpy>=2,<3
  - pandas>=2.2,<4
  - pytorch-cpu>=2.13,<3
  - pyyaml>=6,<7
  - sacrebleu>=2.4,<3
  - safetensors>=0.6,<1
  - tqdm>=4.66,<5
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
