name: ctxagent
description: Fix an issue, revise a pull request, or check one for regressions, in a sandbox and with a proof.
branding:
  icon: check-circle
  color: green

inputs:
  mode:
    description: >-
      `solve` turns an issue into a pull request. `revise` answers a /ctxagent comment on a pull request with a commit.
      `check` judges a pull request, with no model, key or token.
    default: solve
  base-url:
    description: An OpenAI-compatible endpoint, or Anthropic's. `solve` and `revise` need it.
  model:
    description: The endpoint's model. It may be left out if the endpoint serves only one.
  api-key:
    description: The endpoint's key. Take it from a secret.
  issue:
    description: For `solve`, the number of an issue of this repository.
    default: ${{ github.event.issue.number }}
  path:
    description: The project's folder, from the workspace.
    default: .
  options:
    description: More options for the mode's command, quoted as in a shell. No shell reads them, so nothing is expanded.
  fail-on:
    description: When `check` fails. On a `regression` or a failed check, or also when the change is `unproven`.
    default: regression
  github-token:
    description: Reads the issue or the reviews, pushes, and opens or answers the pull request. `check` never gets it.
    default: ${{ github.token }}
  artifact-name:
    description: The artifact that keeps the run. Two uses in one workflow run need two names.
    default: ctxagent-run
  retention-days:
    description: How long the artifact is kept.
    default: "30"

outputs:
  status:
    description: proven, checked, unproven, no_patch or error. skipped if a comment asked for nothing, or may not.
    value: ${{ steps.solve.outputs.status || steps.check.outputs.status }}
  pull-request:
    description: The pull request's URL, if one was opened or revised.
    value: ${{ steps.solve.outputs.pull-request }}
  branch:
    description: The branch that holds the patch, if there is one.
    value: ${{ steps.solve.outputs.branch }}
  pushed:
    description: The commit that `revise` added to the pull request, if it added one.
    value: ${{ steps.solve.outputs.pushed }}
  run:
    description: The folder on the runner that holds the run without its secrets, which is the artifact.
    value: ${{ steps.solve.outputs.run || steps.check.outputs.run }}

runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v6
      with:
        python-version: "3.12"
        update-environment: false

    # No secret is in this step's environment.
    - name: Install ctxagent
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
      # A copy is built, since pip writes into the folder that it builds, and that may be the checkout.
      run: |
        source=$(mktemp -d "$RUNNER_TEMP/ctxagent-source.XXXXXX")
        cp -R "$GITHUB_ACTION_PATH/." "$source"
        "$PYTHON" -I -m venv "$RUNNER_TEMP/ctxagent"
        "$RUNNER_TEMP/ctxagent/bin/pip" install --quiet --disable-pip-version-check "$source"

    - name: Solve the issue, or revise the pull request
      id: solve
      if: ${{ inputs.mode != 'check' }}
      shell: bash
      env:
        CTXAGENT_MODEL_BASE_URL: ${{ inputs.base-url }}
        CTXAGENT_MODEL_NAME: ${{ inputs.model }}
        CTXAGENT_MODEL_API_KEY: ${{ inputs.api-key }}
        GITHUB_TOKEN: ${{ inputs.github-token }}
        INPUT_MODE: ${{ inputs.mode }}
        INPUT_ISSUE: ${{ inputs.issue }}
        INPUT_PATH: ${{ inputs.path }}
        INPUT_OPTIONS: ${{ inputs.options }}
      # When a job is cancelled, only the step's first process is signalled.
      run: exec "$RUNNER_TEMP/ctxagent/bin/python" -I "$GITHUB_ACTION_PATH/scripts/github_action.py"

    # A step of its own, because it may run a fork's code: neither the key nor the token is in its environment.
    - name: Check the pull request
      id: check
      if: ${{ inputs.mode == 'check' }}
      shell: bash
      env:
        INPUT_MODE: ${{ inputs.mode }}
        INPUT_PATH: ${{ inputs.path }}
        INPUT_OPTIONS: ${{ inputs.options }}
        INPUT_FAIL_ON: ${{ inputs.fail-on }}
      run: exec "$RUNNER_TEMP/ctxagent/bin/python" -I "$GITHUB_ACTION_PATH/scripts/github_action.py"

    - name: Keep the run
      if: ${{ always() && (steps.solve.outputs.run || steps.check.outputs.run) }}
      uses: actions/upload-artifact@v7
      with:
        name: ${{ inputs.artifact-name }}
        path: ${{ steps.solve.outputs.run || steps.check.outputs.run }}
        retention-days: ${{ inputs.retention-days }}
        if-no-files-found: ignore
