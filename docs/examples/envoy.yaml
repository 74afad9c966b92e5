# Guards the service at 127.0.0.1:3000. This file has not met a real Envoy.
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

                # One filter for each set of scopes. A route runs every filter
                # that it does not disable.
                http_filters:
                  - name: any-token
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_authz.v3.ExtAuthz
                      transport_api_version: V3
                      status_on_error: {code: ServiceUnavailable}
                      allowed_headers: &credential
                        patterns: [{exact: authorization}, {exact: x-api-key}]
                      http_service:
                        path_prefix: /v1/envoy/-
                        server_uri: &tokend {uri: "http://tokend", cluster: tokend, timeout: 30s}
                        authorization_response: &identity
                          allowed_upstream_headers:
                            patterns: [{exact: x-token-id}, {exact: x-token-scopes}]
                  - name: admin-token
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_authz.v3.ExtAuthz
                      transport_api_version: V3
                      status_on_error: {code: ServiceUnavailable}
                      allowed_headers: *credential
                      http_service:
                        path_prefix: /v1/envoy/admin
                        server_uri: *tokend
                        authorization_response: *identity
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router

                route_config:
                  # The credential, and names that PHP would take for the identity's.
                  request_headers_to_remove:
                    [authorization, x-api-key, x.token.id, x.token-id, x-token.id, x.token.scopes, x.token-scopes, x-token.scopes,
                     x-token-expires, x.token.expires, x.token-expires, x-token.expires]
                  virtual_hosts:
                    - name: guarded
                      domains: ["*"]
                      routes:
                        # Refuse a path that the service might read as a different one.
                        - match:
                            safe_regex:
                              regex: '(?i).*(//|/\.(\.|/|$)|[;\x5c]|%([01].|2[5ef]|3b|5c|[46][1-9a-f]|[57][0-9a])).*'
                          direct_response: {status: 400}
                          typed_per_filter_config:
                            any-token: &skip
                              "@type": type.googleapis.com/envoy.extensions.filters.http.ext_authz.v3.ExtAuthzPerRoute
                              disabled: true
                            admin-token: *skip
                        - match: {prefix: /public/}
                          route: {cluster: service}
                          request_headers_to_remove: [x-token-id, x-token-scopes]
                          typed_per_filter_config: {any-token: *skip, admin-token: *skip}
                        - match: {prefix: /admin, case_sensitive: false}
                          route: {cluster: service}
                          typed_per_filter_config: {any-token: *skip}
                        - match: {prefix: /}
                          route: {cluster: service}
                          typed_per_filter_config: {admin-token: *skip}

  clusters:
    - name: tokend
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
