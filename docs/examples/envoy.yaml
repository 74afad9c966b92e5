# Guards the service at 127.0.0.1:3000. This file has not met a real Envoy.
# Run tokend with --client-address-header X-Forwarded-For.
#   /public/...  open
#   /admin...    a token with the scope "admin"
#   the rest     any token

static_resources:
  listeners:
    - address:  # put your public TLS listener here
        socket_address: {address: 127.0.0.1, port_value: 8080}
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: guarded
                common_http_protocol_options: {headers_with_underscores_action: DROP_HEADER}
                use_remote_address: true  # appends the client's address to X-Forwarded-For
                upgrade_configs: [{upgrade_type: websocket}]
                stream_idle_timeout: 3600s

                http_filters:
                  # Drops the client's own identity headers, whatever their punctuation.
                  - name: drop-identity
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.lua.v3.Lua
                      default_source_code:
                        inline_string: |
                          function envoy_on_request(request)
                            local forged = {}
                            for name in pairs(request:headers()) do
                              if name:match("^x%Wtoken%W") then table.insert(forged, name) end
                            end
                            for _, name in ipairs(forged) do request:headers():remove(name) end
                          end

                  # One filter for each set of scopes. A route runs every filter
                  # that it does not disable.
                  - name: any-token
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_authz.v3.ExtAuthz
                      transport_api_version: V3
                      status_on_error: {code: ServiceUnavailable}
                      allowed_headers: &credential
                        patterns: [{exact: authorization}, {exact: x-api-key}, {exact: x-forwarded-for}]
                      http_service:
                        # Issued tokens pass only if you ask for a scope, or for their
                        # prefix, as in /v1/envoy/-;prefix=cust-
                        path_prefix: /v1/envoy/-
                        server_uri: &tokend {uri: "http://tokend", cluster: tokend, timeout: 30s}
                        authorization_request: &json
                          headers_to_add: [{key: x-token-body, value: json}]  # a refusal gives its reason
                        authorization_response: &identity
                          allowed_upstream_headers:
                            patterns:
                              - exact: x-token-id
                              - exact: x-token-scopes
                              - exact: x-token-owner
                              - exact: x-token-meta
                          allowed_client_headers_on_success:
                            patterns: [{prefix: x-ratelimit-}]
                  - name: admin-token
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_authz.v3.ExtAuthz
                      transport_api_version: V3
                      status_on_error: {code: ServiceUnavailable}
                      allowed_headers: *credential
                      http_service:
                        path_prefix: /v1/envoy/admin
                        server_uri: *tokend
                        authorization_request: *json
                        authorization_response: *identity
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router

                route_config:
                  request_headers_to_remove: [authorization, x-api-key]
                  virtual_hosts:
                    - name: guarded
                      domains: ["*"]
                      routes:
                        # Refuse a path that the service might read as a different one.
                        # \C is any byte; "." does not match one that is not UTF-8.
                        - match:
                            safe_regex:
                              regex: '(?i)\C*(//|/\.(\.|/|$)|[;\x5c]|%([01]\C|2[5ef]|3b|5c|[46][1-9a-f]|[57][0-9a]))\C*'
                          direct_response: {status: 400}
                          typed_per_filter_config:
                            any-token: &skip
                              "@type": type.googleapis.com/envoy.extensions.filters.http.ext_authz.v3.ExtAuthzPerRoute
                              disabled: true
                            admin-token: *skip
                        - match: {prefix: /public/}
                          route: &service {cluster: service, timeout: 0s}  # the default ends a reply after 15 s
                          typed_per_filter_config: {any-token: *skip, admin-token: *skip}
                        - match: {prefix: /admin, case_sensitive: false}
                          route: *service
                          typed_per_filter_config: {any-token: *skip}
                        - match: {prefix: /}
                          route: *service
                          typed_per_filter_config: {admin-token: *skip}

  clusters:
    - name: tokend
      # Close an idle connection before tokend does, at 75 s.
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          common_http_protocol_options: {idle_timeout: 60s}
          explicit_http_config: {http_protocol_options: {}}
      load_assignment:
        cluster_name: tokend
        endpoints:
          - lb_endpoints:
              - endpoint: {address: {pipe: {path: /run/tokend/tokend.sock}}}
    - name: service
      load_assignment:
        cluster_name: service
        endpoints:
          - lb_endpoints:
              - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 3000}}}

# Room for the regular expression above.
layered_runtime:
  layers:
    - name: static
      static_layer: {re2.max_program_size.error_level: 1000}
