# Gates model.pt against the run folder in baseline/. requirements.txt installs benchbench-vision.
name: robustness

on: pull_request

permissions:
  contents: read

jobs:
  check:
    runs-on: [self-hosted, linux] # One that can read ImageNet-C when the cache is cold.
    steps:
      - uses: actions/checkout@v4
        with:
          lfs: true
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install -r requirements.txt

      - id: pack
        uses: actions/cache@v4
        with:
          path: imagenet-c.parquet
          key: imagenet-c-quick-seed-0
      - if: steps.pack.outputs.cache-hit != 'true'
        run: benchbench data pack "imagenet-c=$IMAGENET_C" --quick --out imagenet-c.parquet
        env:
          IMAGENET_C: ${{ vars.IMAGENET_C }}

      - run: benchbench eval model.pt --data imagenet-c=imagenet-c.parquet --out candidate --overwrite
      - run: benchbench check candidate --baseline baseline --require 'imagenet-c.mce<=70' --junit junit.xml

      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: robustness
          path: |
            candidate
            junit.xml
