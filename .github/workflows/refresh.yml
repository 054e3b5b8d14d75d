# This repository's own refresh. Elsewhere, `build-images init --workflow` writes one.
name: Weekly refresh

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions: {}

concurrency:
  group: refresh
  cancel-in-progress: false

jobs:
  locks:
    name: Propose newer pins
    uses: ./.github/workflows/upgrade.yml
    permissions:
      contents: write # to push the branch
      pull-requests: write # to propose it
      id-token: write # for a base in ECR
      packages: read # for a base in GHCR
    with:
      tool: ${{ vars.BUILD_IMAGES_TOOL || '.' }}

  # The committed locks on today's apt packages. Each build job's summary lists what changed.
  system:
    name: Release with a fresh system layer
    if: vars.BUILD_IMAGES_REGISTRY || vars.BUILD_IMAGES_AWS_ROLE
    uses: ./.github/workflows/release.yml
    permissions:
      contents: read
      id-token: write # for ECR
      packages: write # for GHCR
    secrets:
      registry-username: ${{ secrets.REGISTRY_USERNAME }}
      registry-password: ${{ secrets.REGISTRY_PASSWORD }}
    # Add whatever else your own release passes, such as cosign or the other roles.
    with:
      tool: ${{ vars.BUILD_IMAGES_TOOL || '.' }}
      registry: ${{ vars.BUILD_IMAGES_REGISTRY }}
      aws-role: ${{ vars.BUILD_IMAGES_AWS_ROLE }}
      aws-region: ${{ vars.BUILD_IMAGES_AWS_REGION }}
