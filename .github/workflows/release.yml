# A release across machines, for other repositories to call. docs/github-actions.md shows how.
name: Release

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
      cpu:
        description: Test without GPUs, and publish only -cpu-tested tags
        type: boolean
        default: false
      retest:
        description: Also test where evidence already stands for the digest
        type: boolean
        default: false
      cosign:
        description: Install cosign, for publish.sign
        type: boolean
        default: false
      environment:
        description: A GitHub environment, to limit which branches get the registry's credentials
        type: string
      publish-environment:
        description: The environment of the publish job alone, for aws-publish-role to trust
        type: string
      publish-setup:
        description: Shell commands to run before publishing, such as installing the scanner of publish.veto
        type: string
      aws-region:
        description: The region of ECR
        type: string
      aws-role:
        description: The role to assume through OIDC for ECR
        type: string
      aws-test-role:
        description: A pull-only role for the GPU runners, instead of aws-role
        type: string
      aws-publish-role:
        description: The role that may push tags, instead of aws-role
        type: string
      registry:
        description: A registry other than ECR to log in to. For ghcr.io, the workflow's own token is used
        type: string
    secrets:
      registry-username:
        required: false
      registry-password:
        required: false

permissions: {}

# Publishing must not overlap: the tag that lists an image's attachments has no compare-and-swap.
concurrency:
  group: build-images-release-${{ inputs.directory }}
  cancel-in-progress: false

jobs:
  plan:
    name: Plan
    # Every other job needs this one, so no event that can carry a fork's code reaches a self-hosted runner.
    if: contains(fromJSON('["push", "release", "schedule", "workflow_dispatch"]'), github.event_name)
    runs-on: ubuntu-24.04
    permissions:
      contents: read
    defaults: &defaults
      run:
        shell: bash
        working-directory: ${{ inputs.directory }}
    outputs:
      system: ${{ steps.jobs.outputs.system }}
      build: ${{ steps.jobs.outputs.build }}
    steps:
      - &checkout
        uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - &uv
        uses: astral-sh/setup-uv@c771a70e6277c0a99b617c7a806ffedaca235ff9 # v9.0.0
        with:
          enable-cache: false
      - &install
        name: Install build-images
        env:
          TOOL: ${{ inputs.tool }}
        run: uv tool install --force --compile-bytecode "$TOOL"
      - run: build-images lock --locked
      - run: build-images plan
      - id: jobs
        env:
          CPU: ${{ inputs.cpu && '--cpu' || '' }}
        run: build-images plan --jobs ${CPU:+"$CPU"}

  system:
    name: System image (${{ matrix.arch }})
    needs: plan
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.system) }}
    runs-on: ${{ matrix.runs_on }}
    permissions: &may-push
      contents: read
      id-token: write # for ECR, and for signing without a key
      packages: write # for GHCR
    environment: ${{ inputs.environment }}
    defaults: *defaults
    env:
      AWS_ROLE: ${{ inputs.aws-role }}
    steps:
      - *checkout
      - *uv
      - *install
      - &aws
        if: env.AWS_ROLE
        uses: aws-actions/configure-aws-credentials@e6de054238d6b7531b4efff3b6587d9aade6a06c # v6.2.3
        with:
          aws-region: ${{ inputs.aws-region }}
          role-to-assume: ${{ env.AWS_ROLE }}
      - &ecr
        if: env.AWS_ROLE
        uses: aws-actions/amazon-ecr-login@03f1aad4c6c7ffd436567f42f9384779290529bd # v2.1.7
      - &login
        name: Log in to the registry
        if: inputs.registry
        env:
          REGISTRY: ${{ inputs.registry }}
          USERNAME: ${{ secrets.registry-username || github.actor }}
          PASSWORD: ${{ secrets.registry-password || (inputs.registry == 'ghcr.io' && github.token) || '' }}
        run: docker login "$REGISTRY" --username "$USERNAME" --password-stdin <<<"$PASSWORD"
      - name: Install the bootstrap tools
        run: sudo apt-get update -qq && sudo apt-get install -y -qq mmdebstrap debian-archive-keyring uidmap
      - env:
          OPTIONS: ${{ matrix.options }}
        run: xargs build-images build --locked --system-only --refresh-system --stage <<<"$OPTIONS"
      - uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        if: ${{ !cancelled() }}
        with:
          name: system-${{ matrix.arch }}
          path: ${{ inputs.directory }}/.build-images/systems
          include-hidden-files: true

  build:
    name: Build ${{ matrix.cell }}
    needs: [plan, system]
    if: ${{ !cancelled() && needs.plan.result == 'success' }}
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.build) }}
    runs-on: ${{ matrix.runs_on }}
    permissions: *may-push
    environment: ${{ inputs.environment }}
    defaults: *defaults
    env:
      AWS_ROLE: ${{ inputs.aws-role }}
      CELL: ${{ matrix.cell }}
    steps:
      - *checkout
      - *uv
      - *install
      - *aws
      - *ecr
      - *login
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: system-*
          merge-multiple: true
          path: ${{ inputs.directory }}/.build-images/systems
      - run: build-images build --locked --stage --only "$CELL"
      - uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: candidate-${{ matrix.cell }}
          path: ${{ inputs.directory }}/.build-images/candidates
          include-hidden-files: true
      - run: build-images diff "$CELL"

  # Only now are the digests known, and with them the targets whose evidence already stands.
  select:
    name: Select the tests
    needs: [plan, build]
    if: ${{ !cancelled() && needs.plan.result == 'success' }}
    runs-on: ubuntu-24.04
    permissions: &may-pull
      contents: read
      id-token: write # for ECR
      packages: read # for GHCR
    environment: ${{ inputs.environment }}
    defaults: *defaults
    env:
      AWS_ROLE: ${{ inputs.aws-role }}
    outputs:
      test: ${{ steps.jobs.outputs.test }}
    steps:
      - *checkout
      - *uv
      - *install
      - *aws
      - *ecr
      - *login
      - &candidates
        uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: candidate-*
          merge-multiple: true
          path: ${{ inputs.directory }}/.build-images/candidates
      - id: jobs
        env:
          CPU: ${{ inputs.cpu && '--cpu' || '' }}
          RETEST: ${{ inputs.retest && '--retest' || '' }}
        run: build-images plan --jobs ${CPU:+"$CPU"} ${RETEST:+"$RETEST"}

  test:
    name: Test ${{ matrix.cell }} on ${{ matrix.place }}
    needs: select
    if: ${{ !cancelled() && needs.select.result == 'success' && needs.select.outputs.test != '[]' }}
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.select.outputs.test) }}
    runs-on: ${{ matrix.runs_on }}
    timeout-minutes: 120
    permissions: *may-pull
    environment: ${{ inputs.environment }}
    defaults: *defaults
    env:
      AWS_ROLE: ${{ inputs.aws-test-role || inputs.aws-role }}
    steps:
      - *checkout
      - *uv
      - *install
      - *aws
      - *ecr
      - *login
      - *candidates
      - env:
          CELL: ${{ matrix.cell }}
          OPTIONS: ${{ matrix.options }}
        run: xargs build-images test "$CELL" <<<"$OPTIONS"
      # A failed run is evidence too.
      - uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        if: ${{ !cancelled() }}
        with:
          name: evidence-${{ matrix.cell }}-${{ matrix.place }}-${{ github.run_attempt }}
          path: ${{ inputs.directory }}/.build-images/evidence
          include-hidden-files: true
      - name: Log out of the registry
        if: always() && inputs.registry
        env:
          REGISTRY: ${{ inputs.registry }}
        run: docker logout "$REGISTRY"

  publish:
    name: Publish what passed
    needs: [plan, build, test]
    if: ${{ !cancelled() && needs.plan.result == 'success' }}
    runs-on: ubuntu-24.04
    permissions: *may-push
    environment: ${{ inputs.publish-environment || inputs.environment }}
    defaults: *defaults
    env:
      AWS_ROLE: ${{ inputs.aws-publish-role || inputs.aws-role }}
    steps:
      - *checkout
      - *uv
      - *install
      - *aws
      - *ecr
      - *login
      - name: Run publish-setup
        if: inputs.publish-setup
        env:
          SETUP: ${{ inputs.publish-setup }}
        run: bash -eo pipefail -c "$SETUP"
      - if: inputs.cosign
        uses: sigstore/cosign-installer@6f9f17788090df1f26f669e9d70d6ae9567deba6 # v4.1.2
      - *candidates
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: evidence-*
          merge-multiple: true
          path: ${{ inputs.directory }}/.build-images/evidence
      - env:
          CPU: ${{ inputs.cpu && '--cpu' || '' }}
        run: build-images publish ${CPU:+"$CPU"}
      - if: ${{ !cancelled() }}
        run: build-images report --markdown
