# Copy this to .github/workflows/, and replace OWNER/ctxagent@COMMIT. docs/guides/github-action.md has the rest.
name: ctxagent check

# Not `pull_request_target`, which would give a fork's job your secrets. The Action refuses to run on it.
on: pull_request

permissions: {}

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    concurrency:
      group: ctxagent-check-${{ github.event.pull_request.number }}
      cancel-in-progress: true
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v6
        with:
          # The head and not the merge, so that the annotations fall on the right lines.
          ref: ${{ github.event.pull_request.head.sha }}
          fetch-depth: 0
          persist-credentials: false
      - uses: OWNER/ctxagent@COMMIT
        with:
          mode: check
