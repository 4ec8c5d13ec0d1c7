name: benchbench gate
description: Fail a job when an image classifier is less robust than a stored baseline.

inputs:
  model:
    description: The checkpoint to test. Default is the model in pyproject.toml.
    default: ""
  baseline:
    description: The baseline's folder. Default is the one in pyproject.toml.
    default: ""
  data:
    description: Where the data sets are, with one NAME=PATH on each line.
    default: ""
  require:
    description: Limits such as imagenet-c.mce<=55, with one on each line.
    default: ""
  tolerance:
    description: The points that each headline metric may lose. Default is 0.5.
    default: ""
  max-passes:
    description: The most forward passes to spend. Default is one for each row of the baseline.
    default: ""
  out:
    description: The run folder to write. Another model's run there is replaced.
    default: benchbench-run
  junit:
    description: The JUnit XML file to write.
    default: benchbench-junit.xml
  arguments:
    description: Further flags of benchbench gate, with one on each line, such as --input-size=128.
    default: ""
  install:
    description: Whether to install this version of benchbench with pip. Python 3.11 or later must be set up.
    default: "true"

outputs:
  passes:
    description: The forward passes that the verdict took.
    value: ${{ steps.gate.outputs.passes }}

runs:
  using: composite
  steps:
    - if: inputs.install == 'true'
      shell: bash
      run: python -P -m pip install --quiet "$GITHUB_ACTION_PATH"

    - id: gate
      shell: bash
      # The inputs go through the environment, so that the shell never reads them as code.
      env:
        MODEL: ${{ inputs.model }}
        BASELINE: ${{ inputs.baseline }}
        DATA: ${{ inputs.data }}
        REQUIRE: ${{ inputs.require }}
        TOLERANCE: ${{ inputs.tolerance }}
        MAX_PASSES: ${{ inputs.max-passes }}
        OUT: ${{ inputs.out }}
        JUNIT: ${{ inputs.junit }}
        ARGUMENTS: ${{ inputs.arguments }}
      run: |
        arguments=()
        add() {
          while read -r line; do
            if [ -n "$line" ]; then arguments+=("$1$line"); fi
          done <<< "$2"
        }
        add "" "$MODEL"
        add --baseline= "$BASELINE"
        add --data= "$DATA"
        add --require= "$REQUIRE"
        add --tolerance= "$TOLERANCE"
        add --max-passes= "$MAX_PASSES"
        add --out= "$OUT"
        add --junit= "$JUNIT"
        add "" "$ARGUMENTS"
        code=0
        # -P keeps the files of the repository from standing in for the libraries of the same name.
        python -P -m benchbench gate "${arguments[@]}" --overwrite | tee "$RUNNER_TEMP/verdict.txt" || code=$?
        sed -n 's/^Scored \([0-9,]*\) row.*/passes=\1/p' "$RUNNER_TEMP/verdict.txt" | tr -d , >> "$GITHUB_OUTPUT"
        # A model that ends the process with os._exit(0) leaves no verdict.
        if [ "$code" = 0 ] && [ ! -s "$RUNNER_TEMP/verdict.txt" ]; then code=2; fi
        exit "$code"
