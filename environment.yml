name: decodekit
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - anywidget>=0.9.9,<1
  - ipywidgets>=7.7.1,<9
  - jinja2>=3.0.3,<4
  - jupyter_core>=5.1
  - jupyter_server>=2.4
  - jupyterlab>=4,<5
  - matplotlib-base>=3.7,<4
  - nbformat>=5.3
  - numpy>=1.24,<3
  - pandas>=2,<4
  - pytorch-cpu>=2.6,<3
  - pyyaml>=6,<7
  - sacrebleu>=2,<3
  - safetensors>=0.6.1,<1
  - tqdm>=4.60,<5
  - transformers>=5.5,<6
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
