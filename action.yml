name: ctxagent
description: Fix an issue in a sandbox, and open a pull request that holds the evidence and the proof.
branding:
  icon: check-circle
  color: green

inputs:
  base-url:
    description: An OpenAI-compatible endpoint, or Anthropic's.
    required: true
  model:
    description: The endpoint's model. It may be left out if the endpoint serves only one.
  api-key:
    description: The endpoint's key. Take it from a secret.
  issue:
    description: The number of an issue of this repository.
    default: ${{ github.event.issue.number }}
  path:
    description: The project's folder, from the workspace.
    default: .
  options:
    description: More options for `ctxagent solve`, quoted as in a shell. No shell reads them, so nothing is expanded.
  github-token:
    description: Reads the issue, pushes the branch and opens the pull request.
    default: ${{ github.token }}
  artifact-name:
    description: The artifact that keeps the run. Two uses in one workflow run need two names.
    default: ctxagent-run
  retention-days:
    description: How long the artifact is kept.
    default: "30"

outputs:
  status:
    description: proven, checked, unproven, no_patch or error.
    value: ${{ steps.solve.outputs.status }}
  pull-request:
    description: The pull request's URL, if one was opened.
    value: ${{ steps.solve.outputs.pull-request }}
  branch:
    description: The branch that holds the patch, if there is one.
    value: ${{ steps.solve.outputs.branch }}
  run:
    description: The folder on the runner that holds the run without its secrets, which is the artifact.
    value: ${{ steps.solve.outputs.run }}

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

    - name: Solve the issue
      id: solve
      shell: bash
      env:
        CTXAGENT_MODEL_BASE_URL: ${{ inputs.base-url }}
        CTXAGENT_MODEL_NAME: ${{ inputs.model }}
        CTXAGENT_MODEL_API_KEY: ${{ inputs.api-key }}
        GITHUB_TOKEN: ${{ inputs.github-token }}
        INPUT_ISSUE: ${{ inputs.issue }}
        INPUT_PATH: ${{ inputs.path }}
        INPUT_OPTIONS: ${{ inputs.options }}
      # When a job is cancelled, only the step's first process is signalled.
      run: exec "$RUNNER_TEMP/ctxagent/bin/python" -I "$GITHUB_ACTION_PATH/scripts/github_action.py"

    - name: Keep the run
      if: ${{ always() && steps.solve.outputs.run != '' }}
      uses: actions/upload-artifact@v7
      with:
        name: ${{ inputs.artifact-name }}
        path: ${{ steps.solve.outputs.run }}
        retention-days: ${{ inputs.retention-days }}
        if-no-files-found: ignore
