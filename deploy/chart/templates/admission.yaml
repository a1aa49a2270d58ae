{{- $group := "admissionregistration.k8s.io" }}
{{- $version := "v1" }}
{{- if not (.Capabilities.APIVersions.Has (print $group "/v1/MutatingAdmissionPolicy")) }}
{{- if .Capabilities.APIVersions.Has (print $group "/v1beta1/MutatingAdmissionPolicy") }}
{{- $version = "v1beta1" }}
{{- else if semverCompare "<1.36.0-0" .Capabilities.KubeVersion.Version }}
{{- fail "This cluster has no MutatingAdmissionPolicy. Upgrade it to 1.36, or start kube-apiserver with --feature-gates=MutatingAdmissionPolicy=true --runtime-config=admissionregistration.k8s.io/v1beta1=true" }}
{{- end }}
{{- end }}
# The API server itself gives a pod the helper, so this works while the sharer is down. The pod
# gets a copy of its own and nothing of the node's, which the "restricted" security level allows.
apiVersion: {{ $group }}/{{ $version }}
kind: MutatingAdmissionPolicy
metadata:
  name: {{ .Release.Name }}
spec:
  failurePolicy: Fail
  reinvocationPolicy: Never
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  matchConditions:
    - name: opted-in
      expression: object.metadata.?annotations[?"ckpttui.io/share"].orValue("") == "true"
    - name: not-a-copy-of-a-shared-pod
      expression: '!object.spec.?volumes.orValue([]).exists(x, x.name == "ckpttui-helper")'
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        expression: |
          (has(object.spec.volumes) ? [] : [JSONPatch{op: "add", path: "/spec/volumes", value: []}])
          + (has(object.spec.initContainers) ? [] : [
            JSONPatch{op: "add", path: "/spec/initContainers", value: []}
          ]) + [
            JSONPatch{op: "add", path: "/spec/volumes/-", value: {
              "name": dyn("ckpttui-helper"), "emptyDir": dyn({})
            }},
            JSONPatch{op: "add", path: "/spec/volumes/-", value: {
              "name": dyn("ckpttui-pod"),
              "downwardAPI": dyn({"items": [{
                "path": dyn("annotations"), "fieldRef": dyn({"fieldPath": "metadata.annotations"})
              }]})
            }},
            JSONPatch{op: "add", path: "/spec/initContainers/-", value: {
              "name": dyn("ckpttui-helper"),
              "image": dyn({{ quote .Values.image }}),
              "imagePullPolicy": dyn("IfNotPresent"),
              "command": dyn(["cp", "/helper/libckpttui-helper.so", "/ckpttui/helper/"]),
              "volumeMounts": dyn([{"name": "ckpttui-helper", "mountPath": "/ckpttui/helper"}]),
              "resources": dyn({
                "requests": {"cpu": "100m", "memory": "32Mi"},
                "limits": {"cpu": "100m", "memory": "32Mi"}
              }),
              "securityContext": dyn({
                "runAsUser": dyn(65534),
                "runAsNonRoot": dyn(true),
                "allowPrivilegeEscalation": dyn(false),
                "readOnlyRootFilesystem": dyn(true),
                "capabilities": dyn({"drop": ["ALL"]}),
                "seccompProfile": dyn({"type": "RuntimeDefault"})
              })
            }}
          ]
    # libcuda loads only one library, so the helper loads the one that a container had named.
    - patchType: ApplyConfiguration
      applyConfiguration:
        expression: |
          Object{spec: Object.spec{containers: object.spec.containers.map(each,
            Object.spec.containers{
              name: each.name,
              env: [
                Object.spec.containers.env{
                  name: "CUDA_INJECTION64_PATH", value: "/ckpttui/helper/libckpttui-helper.so"
                },
                Object.spec.containers.env{name: "CKPTTUI_AWAIT_SHARER", value: "1"}
              ] + each.?env.orValue([])
                .filter(x, x.name == "CUDA_INJECTION64_PATH" && has(x.value))
                .map(x, Object.spec.containers.env{name: "CKPTTUI_CHAINED_INJECTION", value: x.value}),
              volumeMounts: [
                Object.spec.containers.volumeMounts{
                  name: "ckpttui-helper", mountPath: "/ckpttui/helper", readOnly: true
                },
                Object.spec.containers.volumeMounts{
                  name: "ckpttui-pod", mountPath: "/ckpttui/pod", readOnly: true
                }
              ]
            }
          )}}
---
apiVersion: {{ $group }}/{{ $version }}
kind: MutatingAdmissionPolicyBinding
metadata:
  name: {{ .Release.Name }}
spec:
  policyName: {{ .Release.Name }}
---
# A mistake in an annotation is refused when it is made. The sharer applies the bounds.
apiVersion: {{ $group }}/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ .Release.Name }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE, UPDATE]}
  variables:
    - name: all
      expression: object.metadata.?annotations.orValue({})
    # Only what is new is checked, so that an older pod can always be updated and deleted.
    - name: changed
      expression: |
        variables.all.filter(x, x.startsWith("ckpttui.io/") && (
          oldObject == null || oldObject.metadata.?annotations[?x].orValue("") != variables.all[x]
        ))
  validations:
    - expression: variables.changed.all(x, x.matches("^ckpttui[.]io/(share|priority|idle|max-memory)$"))
      message: ckpttui's annotations are ckpttui.io/share, /priority, /idle and /max-memory
    {{- range $name, $form := dict
      "share" (list "true|false" "\"true\" or \"false\"")
      "priority" (list "[+-]?[0-9]{1,9}" "a whole number, such as \"5\"")
      "idle" (list "[1-9][0-9]{0,5}(s|m|h|d)" "a whole number of s, m, h or d, such as 30m")
      "max-memory" (list "[1-9][0-9]{0,6}(Mi|Gi)B?" "a whole number of Mi or Gi, such as 20Gi") }}
    - expression: >-
        !("ckpttui.io/{{ $name }}" in variables.changed)
        || variables.all["ckpttui.io/{{ $name }}"].matches("^({{ first $form }})$")
      message: {{ printf "ckpttui.io/%s must be %s" $name (last $form) | quote }}
    {{- end }}
---
apiVersion: {{ $group }}/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ .Release.Name }}
spec:
  policyName: {{ .Release.Name }}
  validationActions: [Deny]
