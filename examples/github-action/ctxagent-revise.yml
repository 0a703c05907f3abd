# Copy this to .github/workflows/, and replace OWNER/ctxagent@COMMIT. docs/guides/github-action.md has the rest.
name: ctxagent revise

on:
  issue_comment:
    types: [created]

permissions: {}

jobs:
  revise:
    # This only saves a runner. The Action itself checks that the commenter has write access, and refuses forks.
    if: github.event.issue.pull_request && startsWith(github.event.comment.body, '/ctxagent')
    runs-on: ubuntu-latest
    timeout-minutes: 60
    concurrency: ctxagent-${{ github.event.issue.number }}
    permissions:
      actions: read
      checks: read
      statuses: read
      issues: read
      contents: write
      pull-requests: write
    steps:
      # This is the default branch. Do not check out the pull request: ctxagent fetches it, and runs it in a sandbox.
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: OWNER/ctxagent@COMMIT
        with:
          mode: revise
          base-url: ${{ vars.CTXAGENT_BASE_URL }}
          model: ${{ vars.CTXAGENT_MODEL }}
          api-key: ${{ secrets.CTXAGENT_API_KEY }}
          options: --max-time 2400 --max-tokens 5000000 --set agent.redact=true
