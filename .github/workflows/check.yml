# A check of pull requests that needs no GPU and no registry, for other repositories to call.
name: Check

on:
  workflow_call:
    inputs:
      tool:
        description: Where build-images comes from, as pip takes it, such as git+https://HOST/build-images@COMMIT
        type: string
        required: true
      directory:
        description: The folder of matrix.toml
        type: string
        default: .
      only:
        description: Globs of the cells to take, with spaces or lines between them. By default, all
        type: string
      submodules:
        description: Check out submodules, and theirs
        type: boolean
        default: false
      env:
        description: Lines of NAME=VALUE to set in every job
        type: string
      setup:
        description: Shell commands to run in every job, before build-images is installed
        type: string
      runs-on:
        description: The label of the runner for the jobs that neither build nor test
        type: string
        default: ubuntu-24.04
      build:
        description: Also build and audit each cell, and test it without GPUs. A fork's pull request is never built
        type: boolean
        default: false
      environment:
        description: A GitHub environment, to guard the secrets that a build needs
        type: string
    secrets:
      secret-env:
        description: Lines of NAME=VALUE to set in every job, and to hide in its log
        required: false
      git-token:
        description: A token that reads this repository, and its private submodules and git requirements
        required: false

permissions: {}

jobs:
  plan:
    name: Locks and plan
    # A fork's code stays off the repository's own runners.
    runs-on: ${{ github.event.pull_request && github.event.pull_request.head.repo.full_name != github.repository && 'ubuntu-24.04' || inputs.runs-on }}
    permissions:
      contents: read
    environment: ${{ inputs.environment }}
    defaults: &defaults
      run:
        shell: bash
        working-directory: ${{ inputs.directory }}
    outputs:
      build: ${{ steps.jobs.outputs.build }}
    steps:
      - &checkout
        uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
          submodules: ${{ inputs.submodules && 'recursive' || 'false' }}
          token: ${{ secrets.git-token || github.token }}
      - &variables
        name: Set the variables
        env:
          PLAIN_LINES: ${{ inputs.env }}
          SECRET_LINES: ${{ secrets.secret-env }}
          GIT_TOKEN: ${{ secrets.git-token }}
          ONLY: ${{ inputs.only }}
        run: |
          hide() { [[ -z $1 ]] || printf '::add-mask::%s\n' "${1//%/%25}"; }
          put() { printf '%s\n' "$@" >>"$GITHUB_ENV"; }
          put_lines() {
            while read -r line; do
              [[ -z $line || $line == "#"* ]] && continue
              if [[ ! $line =~ ^[A-Za-z_][A-Za-z0-9_]*= ]]; then
                echo "::error::A line of the $1 is not NAME=VALUE. Encode a value of several lines with base64."
                exit 2
              fi
              [[ $1 == secret* ]] && hide "${line#*=}"
              put "$line"
            done <<<"${2//$'\r'/}"
          }
          put_lines "input env" "${PLAIN_LINES:-}"
          put_lines "secret variables" "${SECRET_LINES:-}"
          if [[ ${GIT_TOKEN:-} ]]; then
            login=$(printf 'x-access-token:%s' "$GIT_TOKEN" | base64 --wrap=0)
            hide "$login"
            host=${GITHUB_SERVER_URL#*://}
            put GIT_CONFIG_COUNT=3 \
              "GIT_CONFIG_KEY_0=http.$GITHUB_SERVER_URL/.extraheader" "GIT_CONFIG_VALUE_0=Authorization: Basic $login" \
              "GIT_CONFIG_KEY_1=url.$GITHUB_SERVER_URL/.insteadOf" "GIT_CONFIG_VALUE_1=git@$host:" \
              "GIT_CONFIG_KEY_2=url.$GITHUB_SERVER_URL/.insteadOf" "GIT_CONFIG_VALUE_2=ssh://git@$host/"
          fi
          if [[ ${ONLY:-} ]]; then
            put "SELECTED_CELLS=$(tr -s '[:space:]' ' ' <<<"$ONLY" | sed -E 's/[^ ]+/--only=&/g')"
          fi
      - &uv
        uses: astral-sh/setup-uv@c771a70e6277c0a99b617c7a806ffedaca235ff9 # v9.0.0
        with:
          enable-cache: false
      - &setup
        name: Run setup
        if: inputs.setup
        env:
          SETUP: ${{ inputs.setup }}
        run: bash -eo pipefail -c "$SETUP"
      - &install
        name: Install build-images
        env:
          TOOL: ${{ inputs.tool }}
        run: uv tool install --force --compile-bytecode "$TOOL"
      - run: xargs build-images lock --locked <<<"${SELECTED_CELLS:-}"
      - run: xargs build-images plan <<<"${SELECTED_CELLS:-}"
      - id: jobs
        run: xargs build-images plan --jobs --cpu <<<"${SELECTED_CELLS:-}"

  build:
    name: Build ${{ matrix.cell }}
    needs: plan
    if: inputs.build && (!github.event.pull_request || github.event.pull_request.head.repo.full_name == github.repository)
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.build) }}
    runs-on: ${{ matrix.runs_on }}
    permissions:
      contents: read
    environment: ${{ inputs.environment }}
    defaults: *defaults
    env:
      CELL: ${{ matrix.cell }}
    steps:
      - *checkout
      - *variables
      - *uv
      - *setup
      - *install
      - name: Install the bootstrap tools
        run: |
          command -v mmdebstrap && exit 0
          sudo apt-get update -qq
          sudo apt-get install -y -qq mmdebstrap debian-archive-keyring uidmap
      - run: build-images build --locked --only "$CELL"
      - run: build-images audit "$CELL"
      - run: build-images test "$CELL" --cpu
