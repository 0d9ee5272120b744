apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base, watcher.yaml]
configMapGenerator:
  - name: standoff-site
    files: [site.toml]
    # With a fixed name, a change reaches the running pod, which reloads it.
    options: { disableNameSuffixHash: true }
