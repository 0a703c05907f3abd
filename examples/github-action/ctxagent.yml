# Copy this to .github/workflows/, and replace OWNER/ctxagent@COMMIT. docs/guides/github-action.md has the rest.
name: ctxagent

on:
  issues:
    types: [labeled]

permissions: {}

jobs:
  solve:
    if: github.event.label.name == 'ctxagent'
    runs-on: ubuntu-latest
    timeout-minutes: 60
    concurrency: ctxagent-${{ github.event.issue.number }}
    permissions:
      contents: write
      issues: read
      pull-requests: write
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: OWNER/ctxagent@COMMIT
        with:
          base-url: ${{ vars.CTXAGENT_BASE_URL }}
          model: ${{ vars.CTXAGENT_MODEL }}
          api-key: ${{ secrets.CTXAGENT_API_KEY }}
          # The time limit is below the job's, so that a slow run still delivers its patch.
          options: --max-time 2400 --max-tokens 5000000 --set agent.redact=true
